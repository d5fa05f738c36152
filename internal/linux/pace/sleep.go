package pace

import (
	"context"
	"time"
)

// Sleep waits for d, or until ctx ends. It reports whether ctx has lasted.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
