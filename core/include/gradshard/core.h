#pragma once

// All of gradshard::core.

#include <gradshard/compressed_tensor.h>
#include <gradshard/coo_tensor.h>
#include <gradshard/error.h>
#include <gradshard/operations.h>
#include <gradshard/printing.h>
#include <gradshard/ragged_tensor.h>
#include <gradshard/saving.h>
#include <gradshard/selected_rows.h>
#include <gradshard/tensor.h>
