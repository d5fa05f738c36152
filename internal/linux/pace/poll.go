package pace

import (
	"context"
	"errors"
	"time"
)

// ErrExpired reports that what Poll waited for did not come.
var ErrExpired = errors.New("wait expired")

// Poll asks done every few milliseconds, for at most limit. It is for what the kernel or
// another process does without telling anyone.
func Poll(ctx context.Context, limit time.Duration, done func() (bool, error)) error {
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if !Sleep(ctx, 5*time.Millisecond) {
			return context.Cause(ctx)
		}
	}
	return ErrExpired
}
