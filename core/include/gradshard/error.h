#pragma once

#include <stdexcept>

namespace gradshard {

/// The base of everything gradshard throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's input was rejected. Nothing has changed.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Host or GPU memory is exhausted.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A GPU is missing, or CUDA failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// A file could not be read or written, or its contents are invalid.
class FileError : public Error {
 public:
  using Error::Error;
};

/// The workers made different collective calls. None took effect, and the cluster is still usable.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// A peer timed out, failed or disconnected. The cluster cannot be used any more.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace gradshard
