#include "options.hpp"

#include <CLI/CLI.hpp>

namespace server {

std::variant<options, int> parse_options(int argc, char** argv) {
  options result;
  CLI::App app("A tensor-parallel inference server. Rank 0 speaks HTTP.", "server");
  app.footer("Example: convene-run -n 4 server --port 8080");
  app.option_defaults()->always_capture_default();

  const auto count = [&](const char* name, std::size_t& value, std::size_t most, const char* help) {
    app.add_option(name, value, help)
        ->check(CLI::Range(std::size_t{1}, most).description(""))
        ->type_name("N");
  };
  const auto duration = [&](const char* name, std::chrono::nanoseconds& value, const char* help) {
    using seconds = std::chrono::duration<double>;
    const auto store = [&value](double given) {
      value = std::chrono::duration_cast<std::chrono::nanoseconds>(seconds(given));
    };
    // The limit is under `config::timeout`, so that no collective times out before its request.
    app.add_option_function<double>(name, store, help)
        ->check(CLI::Range(0.001, 240.0).description(""))
        ->default_str(std::to_string(value / std::chrono::seconds(1)))
        ->type_name("SECONDS");
  };

  app.add_option("--address", result.address, "The IP address to listen on")->type_name("IP");
  app.add_option("--port", result.port, "The port; 0 takes a free one")->type_name("N");
  count("--layers", result.model.layers, 1024, "MLP blocks");
  count("--hidden", result.model.hidden, model::max_hidden, "Hidden units in a block");
  app.add_option("--seed", result.model.seed, "What the weights are made from")->type_name("N");
  count("--threads", result.threads, 1024, "Compute threads on each rank");
  app.add_flag("--shrink", result.shrink, "Go on without a rank that is lost");
  app.add_option("--join-port", result.join_port,
                 "Take new ranks in at this port of MASTER_ADDR. It implies --shrink")
      ->check(CLI::Range(1, 65535).description(""))
      ->default_str("")
      ->type_name("N");
  app.add_option("--join", result.join, "Be a new rank of the server that has this --join-port")
      ->type_name("HOST:PORT");
  count("--max-body", result.max_body, 1 << 20, "Bytes in a request's body");
  count("--max-connections", result.max_connections, 1 << 20, "Open connections");
  count("--max-requests", result.max_requests, most_requests, "Requests in the model at once");
  duration("--idle-timeout", result.idle_timeout, "For a client to start, send or read a message");
  duration("--request-timeout", result.request_timeout, "For the ranks to answer a request");
  duration("--drain-timeout", result.drain_timeout, "For requests to finish after SIGTERM");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& e) {
    return app.exit(e) == 0 ? 0 : 2;
  }
  result.shrink = result.shrink || result.join_port != 0 || !result.join.empty();
  return result;
}

}  // namespace server
