package rtnl

import (
	"context"
	"errors"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
)

// ErrExpired reports that what Poll waited for did not come.
var ErrExpired = errors.New("wait expired")

// Poll waits for at most limit until the kernel has done something by itself.
func Poll(ctx context.Context, limit time.Duration, done func() (bool, error)) error {
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if !pace.Sleep(ctx, 5*time.Millisecond) {
			return context.Cause(ctx)
		}
	}
	return ErrExpired
}
