#include <fmt/format.h>
#include <gradshard/printing.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <ostream>
#include <vector>

#include "core/base/half.h"
#include "core/sparse/coordinates.h"

namespace gradshard {
namespace {

constexpr std::int64_t kLineWidth = 80;
constexpr std::int64_t kMaxUnabbreviatedElementCount = 1000;
constexpr std::int64_t kEdgeItemCount = 3;  // Items shown at each end of an abbreviated axis.
constexpr std::string_view kPrefix = "tensor(";

std::string make_line_break(std::int64_t indent, int line_count = 1) {
  return ',' + std::string(line_count, '\n') + std::string(indent, ' ');
}

std::string format_tuple(const Shape& shape) {
  return shape.rank() == 1 ? fmt::format("({},)", shape[0]) : to_string(shape);
}

/// Numbers in one notation, and the width to which they are padded.
struct FormattedNumbers {
  std::vector<std::string> texts;
  std::size_t width = 1;
};

/// The finite numbers other than zero determine both the notation and the width.
FormattedNumbers format_floats(const std::vector<double>& numbers) {
  const auto is_nonzero_finite = [](double number) { return std::isfinite(number) && number != 0; };
  double min_magnitude = std::numeric_limits<double>::infinity();
  double max_magnitude = 0;
  bool are_integers = true;
  for (const double number : numbers) {
    if (!is_nonzero_finite(number)) continue;
    min_magnitude = std::min(min_magnitude, std::abs(number));
    max_magnitude = std::max(max_magnitude, std::abs(number));
    are_integers &= number == std::ceil(number);
  }
  const bool is_scientific =
      max_magnitude / min_magnitude > 1e3 || max_magnitude > 1e8 || min_magnitude < 1e-4;
  const auto format_number = [&](double number) -> std::string {
    if (std::isnan(number)) return "nan";
    if (is_scientific || std::isinf(number)) return fmt::format("{:.4e}", number);
    return are_integers ? fmt::format("{:.0f}.", number) : fmt::format("{:.4f}", number);
  };
  FormattedNumbers formatted;
  for (const double number : numbers) {
    formatted.texts.push_back(format_number(number));
    if (is_nonzero_finite(number))
      formatted.width = std::max(formatted.width, formatted.texts.back().size());
  }
  return formatted;
}

FormattedNumbers format_integers(const std::vector<std::int64_t>& numbers) {
  FormattedNumbers formatted;
  for (const std::int64_t number : numbers) {
    formatted.texts.push_back(std::to_string(number));
    formatted.width = std::max(formatted.width, formatted.texts.back().size());
  }
  return formatted;
}

/// Formats a tensor's elements as nested lists. It reads only the elements that it prints.
class ElementFormatter {
 public:
  explicit ElementFormatter(const Tensor& tensor)
      : shape_(tensor.shape()), should_abbreviate_(tensor.numel() > kMaxUnabbreviatedElementCount) {
    collect_elements(should_abbreviate_ ? tensor : tensor.to(Device::cpu()));
    formatted_ = integers_.empty() ? format_floats(floats_) : format_integers(integers_);
  }

  /// `indent` is the column of the opening bracket.
  std::string format_axis(std::int64_t indent, int axis = 0) {
    if (axis == shape_.rank())
      return fmt::format("{:>{}}", formatted_.texts[next_index_++], formatted_.width);
    const bool is_innermost = axis == shape_.rank() - 1;
    const std::int64_t items_per_line =
        is_innermost
            ? std::max<std::int64_t>(
                  1, (kLineWidth - indent) / static_cast<std::int64_t>(formatted_.width + 2))
            : 1;
    const bool has_ellipsis = is_abbreviated(shape_[axis]);
    std::string text = "[";
    for (std::int64_t item = 0; item < (has_ellipsis ? 2 * kEdgeItemCount + 1 : shape_[axis]);
         ++item) {
      if (item > 0) {
        text += item % items_per_line != 0
                    ? ", "
                    : make_line_break(indent + 1, std::max(1, shape_.rank() - axis - 1));
      }
      if (has_ellipsis && item == kEdgeItemCount) {
        text += is_innermost ? " ..." : "...";
      } else {
        text += format_axis(indent + 1, axis + 1);
      }
    }
    return text + "]";
  }

 private:
  bool is_abbreviated(std::int64_t size) const {
    return should_abbreviate_ && size > 2 * kEdgeItemCount;
  }

  void collect_elements(const Tensor& tensor) {
    if (tensor.rank() > 0 && is_abbreviated(tensor.size(0))) {
      collect_elements(tensor.slice(0, kEdgeItemCount));
      collect_elements(tensor.slice(tensor.size(0) - kEdgeItemCount, tensor.size(0)));
    } else if (tensor.rank() > 1) {
      for (std::int64_t item = 0; item < tensor.size(0); ++item) collect_elements(tensor[item]);
    } else {
      collect_if_dtype<float>(tensor, floats_);
      collect_if_dtype<double>(tensor, floats_);
      collect_if_dtype<std::byte>(tensor, integers_);
      collect_if_dtype<std::int32_t>(tensor, integers_);
      collect_if_dtype<std::int64_t>(tensor, integers_);
      if (detail::is_half_type(tensor.dtype())) collect_elements(tensor.to(DType::float32));
    }
  }

  template <class T, class Number>
  static void collect_if_dtype(const Tensor& tensor, std::vector<Number>& numbers) {
    if (tensor.dtype() != dtype_of<T>()) return;
    for (const T element : tensor.to_vector<T>()) numbers.push_back(static_cast<Number>(element));
  }

  Shape shape_;
  bool should_abbreviate_;
  std::vector<double> floats_;
  std::vector<std::int64_t> integers_;
  FormattedNumbers formatted_;
  std::size_t next_index_ = 0;
};

std::string format_elements(const Tensor& tensor, std::size_t indent) {
  return tensor.numel() == 0
             ? "[]"
             : ElementFormatter(tensor).format_axis(static_cast<std::int64_t>(indent));
}

/// Builds `tensor(component, ..., attribute, ...)`.
class TensorFormatter {
 public:
  void add_elements(const Tensor& tensor) { text_ += format_elements(tensor, kPrefix.size()); }

  /// Each component starts a new line.
  void add_component(std::string_view name, const Tensor& component) {
    if (text_ != kPrefix) text_ += make_line_break(kPrefix.size());
    const std::string label = fmt::format("{}={}", name, kPrefix);
    text_ += label + format_elements(component, kPrefix.size() + label.size());
    text_ += component.numel() == 0 ? ", size=" + format_tuple(component.shape()) + ")" : ")";
  }

  /// The next attribute starts a new line.
  void end_line() { column_ = kLineWidth; }

  void add_attribute(const std::string& attribute) {
    // PyTorch counts the line that the elements end in as two longer than it is.
    if (column_ == 0)
      column_ = std::ssize(text_) - static_cast<std::int64_t>(text_.rfind('\n')) + 1;
    const bool fits_on_line = column_ + 2 + std::ssize(attribute) <= kLineWidth;
    text_ += (fits_on_line ? ", " : make_line_break(kPrefix.size())) + attribute;
    column_ = (fits_on_line ? column_ + 2 : std::ssize(kPrefix)) + std::ssize(attribute);
  }

  void add_device(Device device) {
    if (device.is_cuda()) add_attribute("device='" + to_string(device) + "'");
  }

  /// Omits a dtype that the printed elements imply.
  void add_dtype(DType dtype, bool has_elements) {
    if (dtype == DType::float32 || (dtype == DType::int64 && has_elements)) return;
    add_attribute("dtype=torch." + (dtype == DType::byte ? "uint8" : to_string(dtype)));
  }

  template <class Sparse>
  std::string build_sparse_string(const Sparse& tensor, const std::string& layout) {
    add_device(tensor.device());
    add_attribute("size=" + format_tuple(tensor.shape()));
    add_attribute("nnz=" + std::to_string(tensor.nnz()));
    add_dtype(tensor.dtype(), true);
    add_attribute("layout=torch.sparse_" + layout);
    return build_string();
  }

  std::string build_string() const { return text_ + ")"; }

 private:
  std::string text_{kPrefix};
  std::int64_t column_ = 0;
};

}  // namespace

std::string to_string(const Tensor& tensor) {
  TensorFormatter formatter;
  formatter.add_elements(tensor);
  formatter.add_device(tensor.device());
  if (tensor.numel() == 0 && tensor.rank() != 1)
    formatter.add_attribute("size=" + format_tuple(tensor.shape()));
  formatter.add_dtype(tensor.dtype(), tensor.numel() > 0);
  return formatter.build_string();
}

std::string to_string(const CooTensor& tensor) {
  TensorFormatter formatter;
  formatter.add_component("indices", tensor.indices());
  formatter.add_component("values", tensor.values());
  formatter.end_line();
  return formatter.build_sparse_string(tensor, "coo");
}

std::string to_string(const CompressedTensor& tensor) {
  const bool is_csr = tensor.layout() == Layout::csr;
  TensorFormatter formatter;
  formatter.add_component(is_csr ? "crow_indices" : "ccol_indices", tensor.compressed_indices());
  formatter.add_component(is_csr ? "col_indices" : "row_indices", tensor.plain_indices());
  formatter.add_component("values", tensor.values());
  return formatter.build_sparse_string(tensor, is_csr ? "csr" : "csc");
}

std::string to_string(const SelectedRows& rows) {
  return to_string(detail::UncheckedFactory::make_coo_view(rows));
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << to_string(tensor);
}
std::ostream& operator<<(std::ostream& out, const CooTensor& tensor) {
  return out << to_string(tensor);
}
std::ostream& operator<<(std::ostream& out, const CompressedTensor& tensor) {
  return out << to_string(tensor);
}
std::ostream& operator<<(std::ostream& out, const SelectedRows& rows) {
  return out << to_string(rows);
}
std::ostream& operator<<(std::ostream& out, const RaggedTensor& tensor) {
  return out << to_string(tensor);
}

}  // namespace gradshard
