#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using test::throws;

auto parsing(const std::string& text) {
  return [text] {
    for (const Node& node : parse_program(text).nodes) loops::loops_of(node);
  };
}

TEST(DamagedProgram, JoinsNothing) {
  EXPECT_THAT(parsing("join "), throws<InputError>("program:1", "\"%\""));
}

TEST(DamagedProgram, HasAViewWhoseBytesOverflow) {
  for (const std::string view :
       {"[4294967296,4294967296]", "[0,4294967296,4294967296]", "[-9223372036854775808]",
        "[3]{9223372036854775807}", "[1]+9223372036854775807"}) {
    EXPECT_THAT(parsing("return %0:f32" + view), throws<InputError>("program:1", "smaller"))
        << view;
  }
}

TEST(DamagedProgram, NumbersABufferTooHigh) {
  EXPECT_THAT(parsing("input %2000000000 4"), throws<InputError>("smaller buffer number"));
}

TEST(DamagedProgram, CallsLoopsWithoutCode) {
  for (const char* call : {"stepgraph::loops_()", "stepgraph::loops_([], [])"}) {
    EXPECT_THAT(parsing(call), throws<InputError>("code")) << call;
  }
}

TEST(DamagedProgram, HasALoopOfImpossibleSize) {
  for (const std::string size : {"4294967296x4294967296", "-4", "4x-6"}) {
    EXPECT_THAT(parsing("stepgraph::loops_([], [], \"" + size + "\")"),
                throws<InputError>("malformed", size));
  }
}

}  // namespace
}  // namespace stepgraph
