#include "stepgraph/trainer/stepfile/syntax/encoding.h"

#include <algorithm>
#include <cctype>
#include <string_view>

#include <fmt/format.h>
#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>
#include <unicode/unistr.h>
#include <unicode/ustring.h>

namespace stepgraph {
namespace {

constexpr std::string_view mark = "\xef\xbb\xbf";

bool is_control(unsigned char byte) {
  return byte < ' ' && std::isspace(byte) == 0 && byte != '\x1a' && byte != '\x1b';
}

// ICU's name for the encoding, if it is sure enough. It looks for UTF-16 in the first 30 bytes, so
// it gets pieces from all over the file.
std::string detect(std::string_view file) {
  constexpr int least_confidence = 30;
  std::string bytes;
  for (size_t i = 0; i < 8; ++i) bytes += file.substr(file.size() / 4 * i / 8 * 4, 4);
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&status));
  ucsdet_setText(detector.getAlias(), bytes.data(), static_cast<int>(bytes.size()), &status);
  const UCharsetMatch* match = ucsdet_detect(detector.getAlias(), &status);
  const bool sure = match != nullptr && ucsdet_getConfidence(match, &status) >= least_confidence;
  return sure ? ucsdet_getName(match, &status) : "";
}

// Nothing if `bytes` are not valid in that encoding.
std::optional<std::string> decode(std::string_view bytes, const std::string& encoding) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUConverterPointer from(ucnv_open(encoding.c_str(), &status));
  ucnv_setToUCallBack(from.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  const icu::UnicodeString wide(bytes.data(), static_cast<int>(bytes.size()), from.getAlias(),
                                status);
  if (U_FAILURE(status) != 0) return std::nullopt;
  std::string text;
  wide.toUTF8String(text);
  return text;
}

void unify_line_endings(std::string& text) {
  size_t kept = std::min(text.find('\r'), text.size());
  for (size_t i = kept; i < text.size(); ++i) {
    const char byte = text[i];
    if (byte == '\r') {
      // Python's csv module writes the longer ending on Windows unless it is told not to.
      const std::string_view rest = std::string_view(text).substr(i);
      i += rest.starts_with("\r\r\n") ? 2 : rest.starts_with("\r\n") ? 1 : 0;
    }
    text[kept++] = byte == '\r' ? '\n' : byte;
  }
  text.resize(kept);
}

}  // namespace

std::optional<std::string> plain_text(std::string bytes, const Location& file) {
  if (const std::string encoding = detect(bytes);
      encoding.starts_with("UTF-16") || encoding.starts_with("UTF-32")) {
    std::optional<std::string> decoded = decode(bytes, encoding);
    if (!decoded) {
      throw InputError(
          file,
          fmt::format("the file starts as {} but is damaged or cut short. Save it again, as UTF-8.",
                      encoding));
    }
    bytes = std::move(*decoded);
    // An array of tokens is valid UTF-16 or UTF-32 too.
    if (!bytes.starts_with(mark) && std::ranges::any_of(bytes, is_control)) return std::nullopt;
  }
  if (bytes.find('\0') != std::string::npos) return std::nullopt;
  size_t marks = 0;
  while (std::string_view(bytes).substr(marks).starts_with(mark)) marks += mark.size();
  bytes.erase(0, marks);
  if (bytes.ends_with('\x1a')) bytes.pop_back();  // how DOS tools end a file
  unify_line_endings(bytes);
  return bytes;
}

std::string as_utf8(std::string text) {
  UErrorCode status = U_ZERO_ERROR;
  u_strFromUTF8(nullptr, 0, nullptr, text.data(), static_cast<int>(text.size()), &status);
  if (status != U_INVALID_CHAR_FOUND) return text;
  return decode(text, "windows-1252").value_or(std::move(text));
}

}  // namespace stepgraph
