package cli

import (
	"context"
	"fmt"
	"os"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/files"
)

func (a *app) writeMetrics(ctx context.Context, h *reconcile.Host, path string) error {
	conflists, err := a.Where.Conflists()
	if err != nil {
		return err
	}
	families, err := metrics.Host(ctx, h, conflists)
	if err != nil {
		return err
	}
	text := metrics.Text(families)
	if path == "" {
		_, err = fmt.Fprint(a.Stdout, text)
		return err
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return command.Usagef("--output: %s is not a regular file; name one to replace", path)
	}
	// node_exporter does not run as root.
	if err := files.Replace(path, []byte(text), 0o644); err != nil {
		return fmt.Errorf("--output: %w", err)
	}
	return nil
}
