#include "http.hpp"

#include <algorithm>
#include <array>
#include <ctime>

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

namespace http {

namespace beast = boost::beast::http;

class reader::parser : public beast::request_parser<beast::string_body> {
 public:
  explicit parser(std::size_t max_body) {
    header_limit(max_header);
    body_limit(max_body);
  }

  std::size_t header_bytes = 0;
};

namespace {

using message = beast::request<beast::string_body>;

[[noreturn]] void refuse_long_header() {
  throw bad_request(431, "the headers are over " + std::to_string(max_header) + " bytes");
}

/// Checks what Beast leaves to its user. Returns whether the client expects a 100.
bool check_header(const message& m) {
  using boost::beast::iequals;
  if (m.version() == 11 && m.count(beast::field::host) != 1) {
    throw bad_request(400, "HTTP/1.1 needs one Host header");
  }
  const std::size_t codings = m.count(beast::field::transfer_encoding);
  if (codings > 1 || (codings == 1 && !iequals(m[beast::field::transfer_encoding], "chunked"))) {
    throw bad_request(501, "the only Transfer-Encoding is chunked");
  }
  if (m.version() != 11 || m.count(beast::field::expect) == 0) return false;
  if (!iequals(m[beast::field::expect], "100-continue")) {
    throw bad_request(417, "the only Expect is 100-continue");
  }
  return true;
}

std::string path_of(std::string_view target) {
  target = target.substr(0, target.find('?'));
  if (const std::string_view scheme = "http://"; target.starts_with(scheme)) {
    const std::size_t slash = target.find('/', scheme.size());
    target = slash == std::string_view::npos ? "/" : target.substr(slash);
  }
  return std::string(target);
}

std::string current_date() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  gmtime_r(&now, &parts);
  return {text.data(), std::strftime(text.data(), text.size(), "%a, %d %b %Y %T GMT", &parts)};
}

}  // namespace

reader::reader(std::size_t max_body)
    : max_body_(max_body), parser_(std::make_unique<parser>(max_body)) {}

reader::~reader() = default;

bool reader::idle() const { return unparsed_.empty() && !parser_->got_some(); }

bool reader::is_head() const { return parser_->get().method() == beast::verb::head; }

reader::progress reader::parse() {
  // Some clients end a body with an empty line.
  if (!parser_->got_some()) unparsed_.erase(0, unparsed_.find_first_not_of("\r\n"));

  while (!parser_->is_done()) {
    if (unparsed_.empty()) return progress::needs_bytes;
    const bool in_header = !parser_->is_header_done();
    boost::beast::error_code error;
    const std::size_t used = parser_->put(boost::asio::buffer(unparsed_), error);
    unparsed_.erase(0, used);

    // Beast's own limit starts again after the first line, and leaves out chunks' headers.
    if (in_header) parser_->header_bytes += used;
    if (error == beast::error::header_limit || parser_->header_bytes > max_header) {
      refuse_long_header();
    }
    if (error == beast::error::need_more) {
      if (unparsed_.size() > max_header) refuse_long_header();
      return progress::needs_bytes;
    }
    if (error == beast::error::body_limit) {
      throw bad_request(413, "the body is over " + std::to_string(max_body_) + " bytes");
    }
    if (error) throw bad_request(400, "malformed HTTP: " + error.message());

    if (in_header && parser_->is_header_done()) {
      const bool expects = check_header(parser_->get());
      if (expects && !parser_->is_done()) return progress::needs_continue;
    }
  }
  return progress::has_request;
}

request reader::take() {
  message& m = parser_->get();
  request result{.method = std::string(m.method_string()),
                 .path = path_of({m.target().data(), m.target().size()}),
                 .body = std::move(m.body()),
                 .keep_alive = parser_->keep_alive()};
  parser_ = std::make_unique<parser>(max_body_);
  return result;
}

std::string serialize(const response& answer, bool keep_alive, bool head) {
  const auto status = static_cast<beast::status>(answer.status);
  std::string text = "HTTP/1.1 " + std::to_string(answer.status) + ' ';
  text += std::string(beast::obsolete_reason(status));
  text += "\r\nDate: " + current_date();
  text += "\r\nContent-Type: application/json";
  text += "\r\nContent-Length: " + std::to_string(answer.json.size());
  if (!answer.allow.empty()) text.append("\r\nAllow: ").append(answer.allow);
  text += keep_alive ? "\r\nConnection: keep-alive\r\n\r\n" : "\r\nConnection: close\r\n\r\n";
  if (!head) text += answer.json;
  return text;
}

}  // namespace http
