// A progress line on standard error for a slow request. Start it before sending the request, and stop it
// afterwards.
#pragma once

#include "api/api.h"

typedef struct ProgressBar ProgressBar;

// Starts the redraw thread. Wraps the body of `request` and sets its `progress`, to track both.
ProgressBar *progress_bar_start(Arena *arena, Request *request);
// Stops the thread and erases the line. Clearing the arena does this too.
void progress_bar_stop(ProgressBar *bar);
