#include "options.hpp"

#include <algorithm>
#include <map>

#include <CLI/CLI.hpp>

#include <convene/config.hpp>
#include <convene/version.hpp>

#include "bootstrap/addresses.hpp"
#include "bootstrap/environment.hpp"
#include "core/environment.hpp"
#include "core/failure.hpp"
#include "process.hpp"

namespace convene::run {
namespace {

constexpr std::uint16_t usual_port = 29500;

constexpr const char* about =
    "Runs N copies of a program on this host, as the ranks of one group.\n"
    "Everything from the program's name on is passed to it unchanged.";

constexpr const char* details =
    R"(Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, GROUP_RANK,
GROUP_WORLD_SIZE, MASTER_ADDR, MASTER_PORT, CONVENE_SECRET and usually
CONVENE_JOB. The first rank on each host gets standard input.

For several hosts, run it on each with the same CONVENE_SECRET (or a file of it
in CONVENE_SECRET_FILE), --nodes, --host and --port. The last two then default
to MASTER_ADDR, and MASTER_PORT or 29500.
torchrun's --nproc-per-node, --nnodes, --master-addr and --master-port work too.

Signals are passed on to the ranks. When a rank fails, the others get SIGTERM,
and SIGKILL after the grace period. So do ranks that outlast a SIGINT, SIGTERM,
SIGHUP or SIGQUIT. Whatever the ranks leave running is killed at the end.

The exit status is that of the first rank to fail (128 + the signal if it was
killed), or 0; 127 or 126 if the program cannot be found or run, and 2 or 125
if the options are wrong or convene-run itself fails.

Examples: convene-run -n 4 --tag ./train --epochs 3
          convene-run -n 4 --nodes 2 --node-rank 0 --host 10.0.0.1 ./train)";

/// Converts underscores and torchrun's names in an option to our spelling. Any "=value" is kept.
std::string respell(const std::string& word) {
  static const std::map<std::string, std::string> torchrun{{"--nproc-per-node", "--ranks"},
                                                           {"--nnodes", "--nodes"},
                                                           {"--master-addr", "--host"},
                                                           {"--master-port", "--port"}};
  std::string name = word.substr(0, word.find('='));
  const std::string value = word.substr(name.size());
  std::replace(name.begin(), name.end(), '_', '-');
  const auto found = torchrun.find(name);
  return (found == torchrun.end() ? name : found->second) + value;
}

/// Strips leading zeros. The parser would read "010", as from a host called node010, as octal.
std::string as_decimal(std::string number) {
  while (number.size() > 1 && number[0] == '0') number.erase(0, 1);
  return number;
}

template <class T>
void add_number(CLI::App& app, const char* name, T& value, int least, int most, const char* type,
                const char* help) {
  app.add_option(name, value, help)
      ->transform(as_decimal)
      ->check(CLI::Range(least, most).description(""))
      ->type_name(type);
}

void add_duration(CLI::App& app, const char* name, std::chrono::milliseconds& value,
                  std::chrono::milliseconds least, const char* help) {
  const auto store = [&value, name, least](const std::string& text) {
    const auto given = core::parse_duration(text);
    if (!given || *given < least || *given > std::chrono::hours(24)) {
      throw CLI::ValidationError(
          name, fmt::format("\"{}\" is not a duration from {} to a day, such as 30s or 10min", text,
                            core::name_duration(least)));
    }
    value = std::chrono::ceil<std::chrono::milliseconds>(*given);
  };
  app.add_option_function<std::string>(name, store, help)->type_name("TIME");
}

void declare(CLI::App& app, options& to) {
  constexpr int most = config::max_size;
  app.footer(details);
  app.set_version_flag("--version", "convene-run " CONVENE_VERSION_STRING);
  app.add_flag("--check", to.check, "Report what this machine offers, and run nothing");
  add_number(app, "-n,--ranks", to.ranks, 1, most, "N", "How many ranks to start on this host");
  add_number(app, "--nodes", to.nodes, 1, most, "N", "How many hosts take part (default: 1)");
  add_number(app, "--node-rank", to.node, 0, most - 1, "K", "Which of them this is, from 0");
  app.add_option("--host", to.host, "Node 0's address (default: 127.0.0.1)")->type_name("HOST");
  add_number(app, "--port", to.port, 0, 65535, "PORT",
             "Where the ranks meet (default: a free port)");
  add_duration(app, "--join-timeout", to.join_timeout, std::chrono::milliseconds(1),
               "How long to wait for the other nodes (default: 10min)");
  app.add_flag("--tag", to.tag, "Start each line of output with its rank");
  app.add_flag("--pin", to.pin, "Pin each rank to one of the allowed processors, in turn");
  app.add_flag("--keep-going", to.keep_going, "Let the other ranks run on when one fails");
  add_duration(app, "--grace", to.grace, {}, "Time between SIGTERM and SIGKILL (default: 5s)");
  app.add_option("program", "The program, followed by its arguments")->type_name("");
}

template <class... Args>
void require(bool holds, fmt::format_string<Args...> complaint, Args&&... args) {
  if (!holds) core::raise(errc::invalid_argument, complaint, std::forward<Args>(args)...);
}

/// Checks the options about nodes, and takes a multi-node job's defaults from the environment.
void settle_nodes(const CLI::App& app, options& opts) {
  require(opts.node < opts.nodes, "--node-rank is {}, but must be less than --nodes, which is {}",
          opts.node, opts.nodes);
  require(!opts.host.empty(), "--host is empty");
  bootstrap::check_host(opts.host, "--host");
  if (opts.nodes == 1) return;
  require(app.count("--node-rank") > 0, "with --nodes {}, each needs its --node-rank, from 0 to {}",
          opts.nodes, opts.nodes - 1);
  if (app.count("--host") == 0) opts.host = core::read_text("MASTER_ADDR").value_or("");
  require(!opts.host.empty(), "several nodes need --host (or MASTER_ADDR): node 0's address");
  bootstrap::check_host(opts.host, "--host (or MASTER_ADDR)");
  if (app.count("--port") == 0) {
    opts.port =
        static_cast<std::uint16_t>(core::read_number("MASTER_PORT", 1, 65535).value_or(usual_port));
  }
  require(opts.port != 0, "several nodes need the same --port, so it cannot be 0");
  // A generated secret could reach the other nodes only over the network that it is to protect.
  require(!bootstrap::read_secret().empty() || bootstrap::read_security() == security_kind::none,
          "several nodes need the same CONVENE_SECRET, which keeps strangers out of the job; make "
          "one with `openssl rand -hex 32`, and export it on each, or name a file that holds it in "
          "CONVENE_SECRET_FILE");
}

}  // namespace

std::variant<options, int> parse_options(int argc, char** argv) {
  options result;
  CLI::App app(about, "convene-run");
  declare(app, result);

  // The program and its arguments are kept from the parser, which would rewrite some of them.
  std::vector<std::string> own;
  int end = 1;
  while (end < argc && argv[end][0] == '-' && std::string_view(argv[end]) != "--") {
    own.push_back(respell(argv[end++]));
    const CLI::Option* option = app.get_option_no_throw(own.back());
    if (option != nullptr && option->get_expected_min() > 0 && end < argc)
      own.emplace_back(argv[end++]);
  }
  if (end < argc && std::string_view(argv[end]) == "--") ++end;
  result.command.assign(argv + end, argv + argc);
  std::reverse(own.begin(), own.end());
  try {
    app.parse(own);
    require(!result.check || argc == 2, "--check takes no program and no other options");
    if (result.check) return result;
    if (result.ranks == 0) throw CLI::RequiredError("--ranks");
    if (result.command.empty()) throw CLI::RequiredError("program");
    settle_nodes(app, result);
  } catch (const CLI::ParseError& e) {
    return app.exit(e) == 0 ? 0 : 2;
  } catch (const exception& e) {
    print_error(e.what());
    return 2;
  }
  return result;
}

}  // namespace convene::run
