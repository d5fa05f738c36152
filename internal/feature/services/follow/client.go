package follow

import (
	"context"
	"log/slog"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad/local"
)

// findClient keeps track of which of Nomad's clients runs on this node, until ctx ends. One that has stopped
// still counts, since its tasks run on. Each look walks /proc.
func findClient(ctx context.Context, known *instances, log *slog.Logger) {
	const period = 5 * time.Minute
	// The client may start after the agent. Its node's report should be there before its first instance.
	retry := pace.Backoff{First: time.Second, Longest: 20 * time.Second}
	misses := 0
	pace.Runner{Wake: known.findClientNow, Period: period}.Run(ctx, func(bool) pace.Next {
		next := pace.Next{NotBefore: time.Now().Add(retry.First)}
		id := local.RunningNodeID()
		if id == "" {
			next.Due = time.Now().Add(retry.Pause(misses))
			misses++
			return next
		}
		misses = 0
		changed := known.setSelf(id)
		if changed {
			log.Info("reports on the checks of this node's Nomad client", "node", id)
		}
		return next
	})
}
