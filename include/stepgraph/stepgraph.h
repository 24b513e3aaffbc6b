// All of stepgraph's interface.
#pragma once

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/collectives/differentiable.h"
#include "stepgraph/executor/compile.h"
#include "stepgraph/executor/executor.h"
#include "stepgraph/executor/optim/data_parallel.h"
#include "stepgraph/executor/optim/gradient_guard.h"
#include "stepgraph/executor/optim/sharded_parameters.h"
#include "stepgraph/executor/optim/update.h"
#include "stepgraph/executor/profile.h"
#include "stepgraph/graphs/record/as_is.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/trainer/job/job.h"
#include "stepgraph/trainer/job/predict.h"
#include "stepgraph/trainer/stepfile/schedule.h"
