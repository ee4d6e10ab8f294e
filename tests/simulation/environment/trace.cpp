#include "tests/simulation/environment/trace.h"

#include <boost/describe/enum_to_string.hpp>

namespace gradshard::simulation {

void Trace::print_event(Event event, const std::string& details) {
  const Process* process = scheduler_.get_current_process();
  *output_ << fmt::format("{:10.6f} {:9} {} {}\n",
                          std::chrono::duration<double>(scheduler_.get_time()).count(),
                          process != nullptr ? process->get_name() : "",
                          boost::describe::enum_to_string(event, ""), details);
}

}  // namespace gradshard::simulation
