// Package plugin is the process's side of the CNI protocol: environment and
// standard input in, one JSON document out.
//
// It does not use the CNI library's skel package, which refuses container IDs
// that we accept, drops the context of errors, and checks for the host's own
// namespace only after the command has run.
package plugin

import (
	"context"
	"fmt"
	"io"
	"time"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Process is the plugin's view of its process.
type Process command.Process

// Run serves one CNI call and returns the exit status.
func Run(p Process) int {
	call, err := config.ParseCall(p.Getenv)
	prepareRuntime(call.Command)
	input, readErr := p.readInput(err == nil && call.Command != config.Version)
	switch {
	case err != nil:
		return p.reply(call.Command, input, nil, err)
	case readErr != nil:
		return p.reply(call.Command, input, nil, cnierr.IO.Errorf("read the configuration from standard input: %w", readErr))
	case call.Command == config.Version:
		return p.reply(call.Command, input, versionDocument(input), nil)
	}
	cfg, cfgErr := config.Parse(input)
	noted := history.Call{Call: call}
	var options config.Options
	if cfg != nil {
		options, noted.Network = cfg.Options, cfg.Name
	} else {
		entry, _ := config.ParseObject(input) // cfgErr has the reason
		options, noted.Network = config.OptionsOf(input), entry.Name()
	}
	status, _ := p.serve(noted, input, options, func(ctx context.Context, h *reconcile.Host) error {
		if cfg != nil && cfg.Builtin {
			h.UseHelper()
		}
		switch since := introduced[call.Command]; {
		case cfg != nil && cfg.CNIVersion < since:
			return cnierr.Version.Errorf("cniVersion: %s has no %s; raise it to %s or later", cfg.CNIVersion, call.Command, since)
		case call.Command == config.Del:
			return attach.Del(ctx, h, cfg, cfgErr, call)
		case call.Command == config.Check:
			return attach.Check(ctx, h, cfg, cfgErr, call)
		case cfgErr != nil:
			return cfgErr
		case call.Command == config.GC:
			return attach.GC(ctx, h, cfg, call)
		case call.Command == config.Status:
			return attach.Status(ctx, h, cfg, call)
		}
		return attach.Add(ctx, h, cfg, call, p.deliverer(ctx, cfg.CNIVersion))
	})
	return status
}

var introduced = map[config.Command]string{config.Check: "0.4.0", config.GC: "1.1.0", config.Status: "1.1.0"}

// readInput reads the configuration. If that is not needed, it only lends the
// reply its version, and someone at a terminal should not have to supply one.
func (p Process) readInput(needed bool) ([]byte, error) {
	type read struct {
		data []byte
		err  error
	}
	done, wait := make(chan read, 1), time.Second
	if needed {
		wait = config.DefaultOptions.Timeout
	}
	go func() {
		data, err := io.ReadAll(io.LimitReader(p.Stdin, config.MaxInput+1))
		done <- read{data, err}
	}()
	select {
	case r := <-done:
		return r.data, r.err
	case <-time.After(wait):
		if needed {
			return nil, fmt.Errorf("it was not closed within %s", wait)
		}
		return nil, nil
	}
}
