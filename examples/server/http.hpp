// HTTP/1.1 as bytes in and bytes out, with no I/O. Boost.Beast does the parsing.

#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace http {

/// The most bytes in a request's line and headers.
inline constexpr std::size_t max_header = 8192;

struct request {
  std::string method;
  std::string path;  ///< Without the query.
  std::string body;
  bool keep_alive = false;
};

struct response {
  int status = 200;
  std::string json;
  std::string_view allow = {};  ///< For a 405.
};

/// A request that is refused, with the status that says why.
class bad_request : public std::runtime_error {
 public:
  bad_request(int status, const std::string& why) : std::runtime_error(why), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

/// Finds the requests in the bytes of one connection.
class reader {
 public:
  enum class progress {
    needs_bytes,
    needs_continue,  ///< The client holds back the body until it is sent `continue_line`.
    has_request,
  };

  explicit reader(std::size_t max_body);
  ~reader();

  void feed(std::string_view bytes) { unparsed_ += bytes; }
  std::size_t unparsed() const { return unparsed_.size(); }

  /// Whether no byte of a further request has come.
  bool idle() const;

  /// Parses as far as the end of one request. Throws `bad_request`, after which it is of no use.
  progress parse();

  /// Returns the request that `parse` has found, and starts on the next.
  request take();

  /// Whether the request that is being read is known to be a HEAD.
  bool is_head() const;

 private:
  class parser;

  std::size_t max_body_;
  std::string unparsed_;
  std::unique_ptr<parser> parser_;
};

inline constexpr std::string_view continue_line = "HTTP/1.1 100 Continue\r\n\r\n";

/// The answer to a HEAD has all but the body.
std::string serialize(const response& answer, bool keep_alive, bool head);

}  // namespace http
