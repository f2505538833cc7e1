// The kinds of gate. Each adds up one term for every column, and makes a logit of that sum.
#pragma once

#include <string>

#include "cpu/simd_math.h"

namespace fk::FK_ISA {

// A column's term, and the direction in which it moves with x.
enum class Term {
  kProduct,   // x * centroid, along the centroid
  kSquare,    // (x - centroid)^2, along x - centroid
  kAbsolute,  // |x - centroid|, along the sign of x - centroid
};

struct Kind {
  const char* name;
  Term term;
  Vec (*logit)(Vec sum);
  // What multiplies the term's direction in x's gradient, given the logit and its gradient.
  Vec (*factor)(Vec grad, Vec logit);
  bool factor_reads_logit = false;
};

inline const Kind& kind_named(const std::string& name) {
  static const Kind kinds[] = {
      {"laplace", Term::kSquare, [](Vec sum) { return -sqrt(sum); },
       [](Vec grad, Vec logit) { return logit == 0 ? Vec{} : grad / logit; }, true},
      {"laplace_l1", Term::kAbsolute, [](Vec sum) { return -sum; },
       [](Vec grad, Vec) { return -grad; }},
      {"gaussian", Term::kSquare, [](Vec sum) { return -sum; },
       [](Vec grad, Vec) { return -2 * grad; }},
      {"softmax", Term::kProduct, [](Vec sum) { return sum; }, [](Vec grad, Vec) { return grad; }},
  };
  for (const Kind& kind : kinds)
    if (name == kind.name) return kind;
  throw std::invalid_argument("unknown gate: " + name);
}

}  // namespace fk::FK_ISA
