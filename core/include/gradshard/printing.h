#pragma once

#include <gradshard/compressed_tensor.h>
#include <gradshard/coo_tensor.h>
#include <gradshard/ragged_tensor.h>
#include <gradshard/selected_rows.h>
#include <gradshard/tensor.h>

#include <iosfwd>
#include <string>

namespace gradshard {

// These match PyTorch's output with its default options, which abbreviate more than 1,000 elements.
std::string to_string(const Tensor& tensor);
std::string to_string(const CooTensor& tensor);
std::string to_string(const CompressedTensor& tensor);
/// Prints the COO form.
std::string to_string(const SelectedRows& rows);
/// Unabbreviated, as text that `RaggedTensor::parse` reads.
std::string to_string(const RaggedTensor& tensor);

std::ostream& operator<<(std::ostream& out, const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const CooTensor& tensor);
std::ostream& operator<<(std::ostream& out, const CompressedTensor& tensor);
std::ostream& operator<<(std::ostream& out, const SelectedRows& rows);
std::ostream& operator<<(std::ostream& out, const RaggedTensor& tensor);

}  // namespace gradshard
