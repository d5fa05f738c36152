package reconcile

import (
	"context"
	"io"
	"log/slog"
	"sync"
	"time"

	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/helper"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Host is one process's handle on the host. It is not safe for concurrent use.
type Host struct {
	Features Features
	Store    ledger.Store
	Log      *slog.Logger
	Driver   driver.Driver
	// Plugins serves the calls that make no interface, such as GC and STATUS.
	Plugins *driver.Plugins
	History *history.Recorder
	// Docker is the daemon that runs Nomad's Docker jobs.
	Docker docker.Socket
	// DockerIsGuessed means that Nomad may use another daemon, so a container that this one does not know may live.
	DockerIsGuessed bool
	// Where says where the commands and the agent find conflists and plugins. It is zero in a CNI call.
	Where conflist.Locations
	// Helper is nil until UseHelper, and where there can be none.
	Helper *helper.Helper

	options config.Options
	nft     nft.Conn
	stamper iptables.Stamper
	// held are the attachments whose lock this process has.
	held map[model.Key]bool
	// lastStamp is that of the ruleset as this process last left it, in order.
	lastStamp stamp
	// linksSeen is the digest whose links this process's last transaction found in order, or nil.
	linksSeen *ledger.Digest
	// warned holds the warnings that have been logged.
	warned sync.Map
}

// NewHost returns the handle. env and stderr are the delegates'.
func NewHost(features Features, options config.Options, log *slog.Logger, env []string, stderr io.Writer) *Host {
	plugins := &driver.Plugins{Env: env, Stderr: stderr, Log: log}
	return &Host{
		Features: features,
		Store:    ledger.Store{Dir: ledger.DefaultDir},
		Log:      log,
		Driver:   driver.Builtin{Driver: plugins},
		Plugins:  plugins,
		History:  &history.Recorder{Dir: history.DefaultDir, Log: log},
		Docker:   docker.DefaultSocket,
		options:  options,
		held:     map[model.Key]bool{},
	}
}

// Cleanup returns a context for work that must go on after ctx has ended.
func (h *Host) Cleanup(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), h.options.CleanupTime())
}

// Tolerate logs an error that must not fail the call. A call may meet one fault in several
// transactions, and logs it once. It is safe for concurrent use.
func (h *Host) Tolerate(what string, err error) {
	if err == nil {
		return
	}
	message := cnierr.Message(err)
	_, repeated := h.warned.LoadOrStore(what+message, true)
	if !repeated {
		h.Log.Warn(what, "error", message)
	}
}

// NFT returns the handle's connection to nftables, for a feature that reads its own tables.
func (h *Host) NFT() *nft.Conn { return &h.nft }

// started is as near to the start of the process as a package can get.
var started = time.Now()

// Reached logs the end of a phase, so that a debug log shows where time goes.
func (h *Host) Reached(phase string) { h.Log.Debug(phase, "after", time.Since(started)) }
