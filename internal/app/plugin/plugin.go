package plugin

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Process is the plugin's view of its process.
type Process struct {
	command.Process
	Features reconcile.Features
}

// Serve serves the process if a runtime has started it as a plugin, and returns the exit status. path
// is the name under which it was started. Otherwise it does nothing, and served is false.
func Serve(p Process, path string) (status int, served bool) {
	name := filepath.Base(path)
	called := p.Getenv("CNI_COMMAND") != ""
	for _, standIn := range reconcile.Implementing[StandIn](p.Features) {
		if !slices.Contains(standIn.StandsInFor(), name) {
			continue
		}
		if !called {
			fmt.Fprintln(p.Stdout, standIn.About(name))
			return 0, true
		}
		return p.runAs(standIn, path), true
	}
	if !called {
		return 0, false
	}
	return p.run(), true
}

// run serves one CNI call made under our own name.
func (p Process) run() int {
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
	cfg, cfgErr := p.Features.Schema().Parse(input)
	options, network := optionsAndName(cfg, input)
	noted := history.Call{Call: call, Network: network}
	status, _ := p.serve(noted, input, options, func(ctx context.Context, h *reconcile.Host) error {
		if cfg != nil && cfg.Builtin {
			h.UseHelper()
		}
		return p.dispatch(ctx, h, call, cfg, cfgErr)
	})
	return status
}

// optionsAndName returns the call's options and its network's name. If the configuration
// could not be parsed, it takes what it can from the input.
func optionsAndName(cfg *config.Network, input []byte) (config.Options, string) {
	if cfg != nil {
		return cfg.Options, cfg.Name
	}
	entry, _ := config.ParseObject(input) // config.Parse has reported the reason
	return config.OptionsOf(input), entry.Name()
}

// dispatch carries out the call's command. DEL and CHECK go ahead even if the configuration
// is faulty, since they can work from the record.
func (p Process) dispatch(ctx context.Context, h *reconcile.Host, call config.Call, cfg *config.Network, cfgErr error) error {
	since := introduced[call.Command]
	switch {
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
}

// introduced has the version of the CNI specification that brought each of the later commands.
var introduced = map[config.Command]string{config.Check: "0.4.0", config.GC: "1.1.0", config.Status: "1.1.0"}

// readInput reads the configuration. If that is not needed, it only lends the
// reply its version, and someone at a terminal should not have to supply one.
func (p Process) readInput(needed bool) ([]byte, error) {
	type read struct {
		data []byte
		err  error
	}
	done := make(chan read, 1)
	wait := time.Second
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
