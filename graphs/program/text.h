#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "stepgraph/graphs/program/program.h"

namespace stepgraph {

/// The text form, which docs/compiler.md describes. Equal programs have equal text.
std::string to_text(const Program& program);
std::string to_text(const Node& node);
std::string to_text(const Argument& argument);
std::string to_text(const View& view);

/// The inverse of `to_text`. Throws InputError with the line.
Program parse_program(std::string_view text);

/// The words that follow a call in the text form.
inline constexpr std::array<std::pair<std::string_view, Effect>, 3> effect_words{{
    {"collective", Effect::collective},
    {"host_random", Effect::host_random},
    {"effect", Effect::other},
}};
inline constexpr std::array<std::pair<std::string_view, bool MathMode::*>, 4> math_words{{
    {"tf32_matmul", &MathMode::tf32_matmul},
    {"tf32_convolution", &MathMode::tf32_convolution},
    {"deterministic", &MathMode::deterministic},
    {"cudnn_benchmark", &MathMode::cudnn_benchmark},
}};

}  // namespace stepgraph
