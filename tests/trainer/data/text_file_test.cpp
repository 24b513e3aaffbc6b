#include "stepgraph/trainer/data/text_file.h"

#include <filesystem>
#include <string>
#include <string_view>

#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using test::throws;

std::string read(const std::string& bytes) {
  const test::TemporaryFolder folder;
  return read_text_file(folder.write("a.txt", bytes), {});
}

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(TextFile, GivesTheSameTextHoweverItWasSaved) {
  const std::string clean = "caf\u00e9 au lait\n\n\U0001F600\n";
  EXPECT_EQ(read(clean), clean);
  EXPECT_EQ(read("\xef\xbb\xbf" + clean), clean);
  EXPECT_EQ(read("caf\u00e9 au lait\r\n\r\n\U0001F600\r\n"), clean);
  EXPECT_EQ(read("caf\u00e9 au lait\r\r\U0001F600\r"), clean);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(read(utf16(u"\ufeffcaf\u00e9 au lait\r\n\r\n\U0001F600\r\n", big_endian)), clean);
    EXPECT_EQ(read(utf16(u"caf\u00e9 au lait\n\n\U0001F600\n", big_endian)), clean);
  }
}

TEST(TextFile, TellsUtf16WithoutAMarkThatStartsInAnotherScript) {
  std::u16string wide =
      u"\u0432\u043e\u0437\u0440\u0430\u0441\u0442,\u2500\u2500\u2500\u2500\u2500\u2500\u2500\n";
  for (int row = 0; row < 9; ++row) wide += u"31,0\n";
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(read(utf16(wide, big_endian)), read(utf16(u'\ufeff' + wide, big_endian)));
  }
}

TEST(TextFile, KeepsBytesThatAreNotUtf8) {
  EXPECT_EQ(read("caf\xe9"), "caf\xe9");
}

TEST(TextFile, RefusesWhatIsNotText) {
  EXPECT_THAT([] { read({"PK\3\4\0\0\0\0", 8}); }, throws<InputError>("a.txt", "not text"));
  const std::u16string tokens{464, 220, 198, 262, 6, 257, 220, 13, 198, 50256};
  EXPECT_THAT([&] { read(utf16(tokens, false)); }, throws<InputError>("not text", "data.tokens"));
  EXPECT_THAT([] { read("\xff\xfex"); }, throws<InputError>("a.txt", "UTF-16"));
}

TEST(TextFile, SaysWhereAnUnreadableFileWasNamed) {
  const test::TemporaryFolder folder;
  const auto reading = [](const std::filesystem::path& path) {
    return [path] { read_text_file(path, {"step.yaml", 3, "data.file"}); };
  };
  EXPECT_THAT(reading(folder.path() / "gone.txt"),
              throws<InputError>("step.yaml:3: data.file", "gone.txt", "No such file"));
  EXPECT_THAT(reading(folder.path()), throws<InputError>("folder"));
  std::filesystem::resize_file(folder.write("big.txt", ""), max_data_bytes + 1);
  EXPECT_THAT(reading(folder.path() / "big.txt"), throws<InputError>("limit is 1.0 GiB"));
}

}  // namespace
}  // namespace stepgraph
