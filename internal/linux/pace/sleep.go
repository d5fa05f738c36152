package pace

import (
	"context"
	"time"
)

// This file waits in a way that a context can cut short.

// Sleep waits for d, and reports whether ctx has lasted.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
