package lock

import "errors"

// ErrHeld reports that someone else had the lock for as long as the caller
// was willing to wait.
var ErrHeld = errors.New("held by another process")
