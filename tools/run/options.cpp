#include "options.hpp"

#include <CLI/CLI.hpp>

#include <convene/config.hpp>

namespace convene::run {
namespace {

constexpr const char* about =
    "Runs N copies of a program on this host, as the ranks of one group.\n"
    "Everything from the program's name on is passed to it unchanged.";

constexpr const char* details =
    R"(Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR
and MASTER_PORT. Rank 0 gets standard input.

Signals are passed on to the ranks. When a rank fails, the others get SIGTERM,
and SIGKILL after the grace period. So do ranks that outlast a SIGINT, SIGTERM,
SIGHUP or SIGQUIT. Whatever the ranks leave running is killed at the end.

The exit status is that of the first rank to fail (128 + the signal if it was
killed), or 0; 127 or 126 if the program cannot be found or run, and 2 or 125
if the options are wrong or convene-run itself fails.

Example: convene-run -n 4 --tag ./train --epochs 3)";

}  // namespace

std::variant<options, int> parse_options(int argc, char** argv) {
  options result;
  double grace_seconds = 5;
  CLI::App app(about, "convene-run");
  app.footer(details);
  app.set_version_flag("--version", "convene-run " CONVENE_VERSION);
  app.add_option("-n,--ranks", result.ranks, "How many ranks to start")
      ->required()
      ->check(CLI::Range(1, config::max_size).description(""))
      ->type_name("N");
  app.add_option("--port", result.port, "Where the ranks meet (default: a free port)")
      ->check(CLI::Range(0, 65535).description(""))
      ->type_name("PORT");
  app.add_flag("--tag", result.tag, "Start each line of output with its rank");
  app.add_flag("--pin", result.pin, "Pin each rank to one of the allowed processors, in turn");
  app.add_flag("--keep-going", result.keep_going, "Let the other ranks run on when one fails");
  app.add_option("--grace", grace_seconds, "Time between SIGTERM and SIGKILL (default: 5)")
      ->check(CLI::Range(0.0, 86400.0).description(""))
      ->type_name("SECONDS");
  std::string program;
  app.add_option("program", program, "The program, followed by its arguments")
      ->required()
      ->type_name("");

  // The parser sees nothing after the program, since it would rewrite some arguments.
  int end = 1;
  while (end < argc && argv[end][0] == '-' && std::string_view(argv[end]) != "--") {
    const CLI::Option* option = app.get_option_no_throw(argv[end]);
    end += option != nullptr && option->get_expected_min() > 0 ? 2 : 1;
  }
  if (end < argc && std::string_view(argv[end]) == "--") ++end;
  try {
    app.parse(std::min(end + 1, argc), argv);
  } catch (const CLI::ParseError& e) {
    return app.exit(e) == 0 ? 0 : 2;
  }
  result.command.assign(argv + end, argv + argc);
  result.grace = std::chrono::milliseconds(static_cast<std::int64_t>(grace_seconds * 1000));
  return result;
}

}  // namespace convene::run
