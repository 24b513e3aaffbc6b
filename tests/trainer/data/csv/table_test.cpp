#include "stepgraph/trainer/data/csv/table.h"

#include <string>
#include <utility>
#include <vector>

#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph::csv {
namespace {

using test::throws;
using testing::ElementsAre;

class CsvTable : public testing::Test {
 protected:
  Table read(const std::string& text, TargetKind kind = TargetKind::classes) {
    spec.files = {folder.write("rows.csv", text)};
    return read_table(spec, kind);
  }

  auto reading(const std::string& text, TargetKind kind = TargetKind::classes) {
    return [this, text, kind] { read(text, kind); };
  }

  test::TemporaryFolder folder;
  DataSpec spec{.target = {"label"}};
};

TEST_F(CsvTable, ScalesInputsAndLeavesOutIgnoredColumns) {
  spec.scale = 0.5;
  spec.ignore = {"Note"};
  const Table table = read("a,label,note,b\n2,3,\"two\nlines, \"\"quoted\"\"\",4\n\n6,0,,8\n");
  EXPECT_THAT(table.inputs, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(table.labels, ElementsAre(3, 0));
  EXPECT_THAT(table.lines, ElementsAre(2, 5));
}

TEST_F(CsvTable, ReadsSeveralTargetsInTheOrderNamedOrNone) {
  spec.target = {"v", "u"};
  EXPECT_THAT(read("u,x,v\n1,2,3.5\n", TargetKind::numbers).targets, ElementsAre(3.5, 1));
  EXPECT_THAT(reading("u,x,v\n1,2,3\n"), throws<InputError>("rows.csv:2", "one-hot"));
  spec.target = {};
  EXPECT_THAT(read("Title, with, commas\nu;v\n1,5;2,5\n").inputs, ElementsAre(1.5, 2.5));
  EXPECT_THAT(read("Title\nu\n1\n2\n").inputs, ElementsAre(1, 2));
}

TEST_F(CsvTable, ReadsFilesAsPeopleSaveThem) {
  for (const char* text : {
           "a,b,label\n1.5,-2000,3\n0.25,1,0",
           "\xef\xbb\xbf\"a\",b,label\r\n1.5,-2000,3\r\n0.25,1,0\r\n",
           "a,b,label\r1.5,-2000,3\r0.25,1,0\r",
           "\"a\",\"b\",\"label\"\n\"1.5\",\"-2,000\",\"3\"\n\"0.25\",\"1\",\"0\"\n",
           "a;b;label\n1,5;-2.000;3\n0,25;1;0\n",
           "a,b,label\n\"1,5\",-2 000,3\n\",25\",1,0\n",
           "a\tb\tlabel\n1.5\t-2E+03\t3\n.25\t+1\t0\n",
           "a|b|label\n1.5|\u22122000|3\n0.25|TRUE|false\n",
           "a,b,label\n1.5,(2000),3\n0.25,1,0\n",
           "a,b,label\n1.5,2000-,3\n0.25,1,0\n",
           "sep=:\na:b:label\n1.5:-2000:3\n0.25:1:0\n",
           "\n,,\na,b,label\n\n1.5,-2000,3\n,,\n \n0.25,1,0\n,,,,\n",
           "Label,,\n\"Made in May, by label\nRows:,2\n\na,b,label\n1.5,-2000,3\n0.25,1,0\n",
           " A , B , LABEL \n 1.5 , -2000 , 3.0\u00a0\n0.25, 1, 0.0\n",
           "a,b,label,\n1.5,-2000,3,\n0.25,1,0\n",
           ",a,b,label\n0,1.5,-2000,3\n1,0.25,1,0\n",
           ",a,,b,label\n,1.5,,-2000,3\n,0.25,,1,0\n",
           "0,1,label\n1.5,-2000,3\n0,1,label\n0.25,1,0\n",
       }) {
    SCOPED_TRACE(text);
    const Table table = read(text);
    EXPECT_THAT(table.inputs, ElementsAre(1.5, -2000, 0.25, 1));
    EXPECT_THAT(table.labels, ElementsAre(3, 0));
  }
}

TEST_F(CsvTable, MatchesNamesSavedInWindows1252) {
  spec.target = {"ann\u00e9e"};
  EXPECT_THAT(read("x;ann\xe9\x65\n1;2\n").labels, ElementsAre(2));
}

TEST_F(CsvTable, TakesNumbersForNamesOnlyIfTheyCountTheColumns) {
  spec.target = {"2"};
  EXPECT_THAT(read("0,1,2\n5,6,1\n0,1,2\n").labels, ElementsAre(1, 2));
  EXPECT_THAT(reading("7,4,2\n5,6,1\n"), throws<InputError>("rows.csv:1", "no header"));
}

TEST_F(CsvTable, AsksWhenTheDecimalMarkIsInDoubt) {
  EXPECT_THAT(read("a,label\n1.234,0\n").inputs, ElementsAre(1.234F));
  EXPECT_THAT(read("a;label\n1.234;0\n0.5;0\n").inputs, ElementsAre(1.234F, 0.5));
  EXPECT_THAT(reading("a;label\n1.234;0\n"), throws<InputError>("1.234 or 1234", "data.decimal"));
  EXPECT_THAT(reading("a\tlabel\n1,234\t0\n"), throws<InputError>("rows.csv:2", "data.decimal"));
  spec.decimal = ',';
  EXPECT_THAT(read("a\tlabel\n1,234\t0\n").inputs, ElementsAre(1.234F));
}

TEST_F(CsvTable, NamesTheLineColumnAndFixOfABadRow) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"1,abc,0", R"(column "b": "abc" is not a number. Correct)"},
      {"1,0x10,0", R"(column "b": "0x10" is not a number)"},
      {"1,1 2,0", R"(column "b": "1 2" is not a number)"},
      {"1,--2,0", R"(column "b": "--2" is not a number)"},
      {"inf,2,0", R"(column "a": "inf" is not a finite number. Replace)"},
      {"1e999,2,0", R"(column "a": "1e999" is not a finite number)"},
      {"1e39,2,0", R"(column "a": 1e+39 is too large for float32)"},
      {"\"1,5\",2,0", R"(column "a": "1,5" has another decimal mark than "0.5" on line 2)"},
      {"1,2", R"(column "label": the row has 2 cells, and the header on line 1 has 3. Fill)"},
      {"1,2,0,4", R"(column "label": the row has 4 cells)"},
      {"1,\"2,0", "the quote that opens \"2\" is not closed"},
      {"1,2,1.5", R"(column "label": "1.5" is not a whole number)"},
      {"1,2,1e30", R"(column "label": "1e30" is out of range)"},
      {"1,2,cat", R"(column "label": "cat" is not a number. Correct it, or remove)"},
  };
  for (const auto& [row, message] : faults) {
    EXPECT_THAT(reading("a,b,label\n0.5,1,0\n\n" + row + "\n1,1,1\n"),
                throws<InputError>("rows.csv:4: " + message));
  }
  EXPECT_THAT(reading("a,label\n1,2\n", TargetKind::probabilities),
              throws<InputError>("rows.csv:2", "from 0 to 1"));
}

TEST_F(CsvTable, NumbersWordsAndMarksWhatIsMissing) {
  const Table table = read("a,b,label\nx,N/A,\"b\"\"\"\n\"y, z\",1,a\nx,2,?\n,null,a\n");
  const auto missing = testing::IsNan();
  EXPECT_THAT(table.inputs, ElementsAre(0, missing, 1, 1, missing, missing));
  EXPECT_THAT(table.words.at(0), ElementsAre("x", "y, z"));
  EXPECT_THAT(table.classes, ElementsAre("a", "b\""));
  EXPECT_THAT(table.labels, ElementsAre(1, 0, 0));
  EXPECT_EQ(table.unlabelled_rows, 1);
  EXPECT_THAT(reading("a,label\nx,0\ny,1\nTotal,1\n"), throws<InputError>("rows.csv:4", "summary"));
}

TEST_F(CsvTable, RefusesMoreCategoriesThanItsLimit) {
  std::string text = "a,label\n";
  for (int row = 0; row < 5000; ++row) text += "w" + std::to_string(row % 1001) + ",0\n";
  EXPECT_THAT(reading(text), throws<InputError>("column \"a\"", "over 1000", "data.ignore"));
}

TEST_F(CsvTable, RefusesAHeaderThatDoesNotFit) {
  EXPECT_THAT(reading("Title\na;lable\n1,5;2\n"),
              throws<InputError>("rows.csv:2", "Did you mean \"lable\"?"));
  EXPECT_THAT(reading("a b label\n1 2 3\n"), throws<InputError>("data.delimiter"));
  EXPECT_THAT(reading("label,a,label\n1,2,3\n"), throws<InputError>("columns 1 and 3"));
  EXPECT_THAT(reading("1,2\n3,4\n"), throws<InputError>("no header"));
  EXPECT_THAT(reading("1,2\na,label\n3,4\n"),
              throws<InputError>("rows.csv:1", "before the header"));
  EXPECT_THAT(reading(",a,label\n7,1,0\n"), throws<InputError>("column 1", "no name"));
  EXPECT_THAT(reading("label\n1\n"), throws<InputError>("no column is left"));
  EXPECT_THAT(reading("a,label\n"), throws<InputError>("no rows"));
  EXPECT_THAT(reading("\n \n"), throws<InputError>("empty"));
}

TEST_F(CsvTable, DoesNotTakeARowOfTotalsForData) {
  spec.ignore = {"name"};
  EXPECT_THAT(reading("name,a,label\nx,1,0\ny,2,1\nTotal,3,1\n"),
              throws<InputError>("rows.csv:4: column \"name\"", "Remove it"));
  EXPECT_THAT(read("name,a,label\nsum,1,0\nmax,2,1\nsum,3,1\n").inputs, ElementsAre(1, 2, 3));
}

TEST_F(CsvTable, RefusesARowWithTooManyCells) {
  spec.delimiter = ',';
  EXPECT_THAT(reading("a,label\n1" + std::string(1 << 20, ',')), throws<InputError>("more than"));
}

}  // namespace
}  // namespace stepgraph::csv
