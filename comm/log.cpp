#include "comm/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>
#include <memory>
#include <string>

namespace gradshard::detail {
namespace {

// Not registered, so that it does not affect the application's use of spdlog.
spdlog::logger make_logger() {
  spdlog::logger logger("gradshard", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  const char* setting = std::getenv("GRADSHARD_LOG");
  const std::string name = setting != nullptr && *setting != '\0' ? setting : "info";
  const auto level = spdlog::level::from_str(name);  // `off` for any unknown name.
  if (level != spdlog::level::off || name == "off") {
    logger.set_level(level);
  } else {
    logger.warn("GRADSHARD_LOG must be info, warning or off, not '" + name + "'");
  }
  return logger;
}

spdlog::logger& get_logger() {
  // Never destroyed, because the destructor of a static Cluster may log.
  static auto* const instance = new spdlog::logger(make_logger());
  return *instance;
}

}  // namespace

void log_info(std::string_view message) { get_logger().info(message); }
void log_warning(std::string_view message) { get_logger().warn(message); }

}  // namespace gradshard::detail
