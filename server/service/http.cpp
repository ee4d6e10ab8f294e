#include "server/service/http.h"

// The Beast of Boost 1.81 uses std::aligned_storage, which C++23 deprecates.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#pragma GCC diagnostic pop

#include <sstream>

#include "server/service/metrics.h"

namespace gradshard::detail {
namespace {

namespace http = boost::beast::http;
using Response = http::response<http::string_body>;

Response make_response(http::status status, std::string body) {
  return {status, 11, std::move(body)};
}

Response route_request(ServiceContext& service, const http::request<http::empty_body>& request) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view target = request.target();
  const std::string_view path = target.substr(0, target.find('?'));
  if (path != "/healthz" && path != "/metrics")
    return make_response(http::status::not_found, "Expected the path /healthz or /metrics.\n");
  if (request.method() != http::verb::get && request.method() != http::verb::head)
    return make_response(http::status::method_not_allowed, "Expected the method GET or HEAD.\n");
  if (path == "/healthz") return make_response(http::status::ok, "ok\n");

  const std::string_view authorization = request[http::field::authorization];
  if (!boost::beast::iequals(authorization.substr(0, kScheme.size()), kScheme) ||
      service.tokens.get_access(authorization.substr(kScheme.size())) == Access::none) {
    Response rejection =
        make_response(http::status::unauthorized,
                      "Send the read-only token, as 'Authorization: Bearer TOKEN'.\n");
    rejection.set(http::field::www_authenticate, "Bearer");
    return rejection;
  }
  return make_response(http::status::ok,
                       format_metrics(service.shard, service.dispatcher.get_status(Access::read)));
}

}  // namespace

std::string handle_http_request(ServiceContext& service, std::string_view header, bool lacks_tls) {
  http::request_parser<http::empty_body> parser;
  boost::beast::error_code error;
  parser.put(boost::asio::buffer(header), error);

  Response response = make_response(http::status::bad_request, "This is a gradshard service.\n");
  if (lacks_tls) {
    response.body() = "This service requires HTTPS.\n";
  } else if (!error) {
    response = route_request(service, parser.get());
  }
  response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
  response.keep_alive(false);
  response.prepare_payload();
  std::ostringstream text;
  text << response.base();
  return text.str() + (parser.get().method() == http::verb::head ? "" : response.body());
}

}  // namespace gradshard::detail
