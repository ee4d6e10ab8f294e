#pragma once

// Everything but MPI.

#include <gradshard/cluster.h>
#include <gradshard/core.h>
#include <gradshard/table.h>
