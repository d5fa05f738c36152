// Package plugin is the process's side of the CNI protocol: environment and
// standard input in, one JSON document out.
//
// It does not use the CNI library's skel package, which refuses container IDs
// that we accept, drops the context of errors, and checks for the host's own
// namespace only after the command has run.
package plugin

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"syscall"
	"time"

	"nomad-bridge-cni/internal/attach"
	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// Process is the plugin's view of its process.
type Process struct {
	Env            []string
	Getenv         func(string) string
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// Run serves one CNI call and returns the exit status.
func Run(p Process) int {
	call, err := config.ParseCall(p.Getenv)
	input, readErr := p.readInput(err == nil && call.Command != config.Version)
	var output []byte
	switch {
	case err != nil:
	case readErr != nil:
		err = cnierr.IO.Errorf("read the configuration from standard input: %w", readErr)
	case call.Command == config.Version:
		output = versionDocument(input)
	default:
		output, err = p.serve(call, input)
	}
	return p.reply(call.Command, input, output, err)
}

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

// reply prints the outcome of a call and returns the exit status.
func (p Process) reply(command config.Command, input, output []byte, err error) (status int) {
	if err != nil {
		output, status = errorDocument(command, input, err), 1
	}
	if len(output) > 0 {
		if _, err := p.Stdout.Write(append(output, '\n')); err != nil {
			return 1
		}
	}
	return status
}

func (p Process) serve(call config.Call, input []byte) (output []byte, err error) {
	cfg, cfgErr := config.Parse(input)
	var options config.Options
	if cfg != nil {
		options = cfg.Options
	} else {
		options = config.OptionsOf(input)
	}
	return p.withEngine(call, options, func(ctx context.Context, engine *attach.Engine) ([]byte, error) {
		if cfg != nil {
			if since := introduced[call.Command]; cfg.CNIVersion < since {
				return nil, cnierr.Version.Errorf("cniVersion: %s has no %s; raise it to %s or later", cfg.CNIVersion, call.Command, since)
			}
		}
		switch {
		case call.Command == config.Del:
			return nil, engine.Del(ctx, cfg, cfgErr, call)
		case call.Command == config.Check:
			return nil, engine.Check(ctx, cfg, cfgErr, call)
		case cfgErr != nil:
			return nil, cfgErr
		case call.Command == config.GC:
			return nil, engine.GC(ctx, cfg, call)
		case call.Command == config.Status:
			return nil, engine.Status(ctx, cfg, call)
		}
		res, err := engine.Add(ctx, cfg, call)
		if err != nil {
			return nil, err
		}
		return result.Encode(res, cfg.CNIVersion)
	})
}

var introduced = map[config.Command]string{config.Check: "0.4.0", config.GC: "1.1.0", config.Status: "1.1.0"}

// withEngine runs f under the call's deadline, signals and log.
func (p Process) withEngine(call config.Call, options config.Options, f func(context.Context, *attach.Engine) ([]byte, error)) (output []byte, err error) {
	// A soft limit: comparing a thousand containers' rules then costs more garbage
	// collection instead of more memory. Ordinary calls never come near it.
	debug.SetMemoryLimit(18 << 20)
	log, closeLog := p.openLog(options)
	defer closeLog()
	log = log.With("command", call.Command, "container", call.ContainerID)
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("internal error: %v: %s", fault, debug.Stack())
		}
		if err != nil {
			log.Error("failed", "error", cnierr.Message(err))
		} else {
			log.Info("done")
		}
	}()

	// A signal makes ADD roll back. DEL has nothing to go back to, so it finishes.
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	if call.Command == config.Del {
		ctx = context.WithoutCancel(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, options.Timeout,
		fmt.Errorf("the call's timeout of %s ran out (%w)", options.Timeout, context.DeadlineExceeded))
	defer cancel()
	output, err = f(ctx, &attach.Engine{
		Store: ledger.Store{Dir: ledger.DefaultDir}, Options: options, Log: log, Env: p.Env, Stderr: p.Stderr,
	})
	if err != nil && ctx.Err() != nil {
		err = cnierr.Retry.Wrap(err)
	}
	return output, err
}

// openLog falls back to standard error: a log that cannot be opened must not cost
// a container its network.
func (p Process) openLog(options config.Options) (log *slog.Logger, closeLog func()) {
	level := &slog.HandlerOptions{Level: options.LogLevel}
	log = slog.New(slog.NewTextHandler(p.Stderr, level))
	if options.LogFile == "" {
		return log, func() {}
	}
	file, err := os.OpenFile(options.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		log.Warn("cannot open logFile", "error", err)
		return log, func() {}
	}
	return slog.New(slog.NewTextHandler(file, level)), func() { _ = file.Close() }
}

// replyVersion returns the version that the caller speaks, or else our newest.
func replyVersion(input []byte) string {
	var doc struct {
		CNIVersion string `json:"cniVersion"`
	}
	versions := chain.Versions()
	if json.Unmarshal(input, &doc) == nil && slices.Contains(versions, doc.CNIVersion) {
		return doc.CNIVersion
	}
	return versions[len(versions)-1]
}

func versionDocument(input []byte) []byte {
	return config.Marshal(struct {
		CNIVersion        string   `json:"cniVersion"`
		SupportedVersions []string `json:"supportedVersions"`
	}{replyVersion(input), chain.Versions()})
}

func errorDocument(command config.Command, input []byte, err error) []byte {
	message := cnierr.Message(err)
	if command == config.Del {
		message = cnierr.TeardownMessage(err)
	}
	return config.Marshal(struct {
		CNIVersion string      `json:"cniVersion"`
		Code       cnierr.Code `json:"code"`
		Msg        string      `json:"msg"`
	}{replyVersion(input), cnierr.CodeOf(err), message})
}
