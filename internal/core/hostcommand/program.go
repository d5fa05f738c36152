package hostcommand

import (
	"context"
	"log/slog"

	"github.com/spf13/pflag"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Program is one run of the command line of a program that works on this host.
type Program struct {
	command.Program
	Features reconcile.Features
	// Named holds the flags that say where things are, for the commands that have them.
	Named conflist.LocationFlags
	// Where is set by Locate.
	Where conflist.Locations
}

// AddLocationFlags adds the flags that say where Nomad's configuration, the conflists and Docker are.
func (p *Program) AddLocationFlags(flags *pflag.FlagSet) {
	p.Named.AddNomadConfig(flags)
	p.Named.AddConfigDir(flags)
	p.Named.AddDockerSocket(flags)
}

// HostBody is the work of a command that looks at the host.
type HostBody func(context.Context, *reconcile.Host) error

// OnHost is Run for a command that looks at the host, which it opens with OpenHost.
func (p *Program) OnHost(body HostBody) command.RunE { return p.onHost(p.OpenHost, body) }

// OnHostQuietly is OnHost for a command that reports the faults in Nomad's configuration by itself.
func (p *Program) OnHostQuietly(body HostBody) command.RunE { return p.onHost(p.openQuietly, body) }

func (p *Program) onHost(open func() (*reconcile.Host, error), body HostBody) command.RunE {
	return p.Run(func(ctx context.Context, _ []string) error {
		h, err := open()
		if err != nil {
			return err
		}
		return body(ctx, h)
	})
}

// OpenHost needs root. It warns of faults in Nomad's configuration, and goes on.
func (p *Program) OpenHost() (*reconcile.Host, error) {
	h, err := p.openQuietly()
	if err == nil {
		p.WarnOfNomadFaults()
	}
	return h, err
}

func (p *Program) openQuietly() (*reconcile.Host, error) {
	if err := command.RequireRoot("see the host's rules and records"); err != nil {
		return nil, err
	}
	if err := p.Locate(); err != nil {
		return nil, err
	}
	return p.NewHost(p.Logger(slog.LevelWarn), p.Where), nil
}

// NewHost returns a handle on the host. Every command and every duty of the agent gets its handle here.
func (p *Program) NewHost(log *slog.Logger, where conflist.Locations) *reconcile.Host {
	h := reconcile.NewHost(p.Features, config.DefaultOptions, log, p.Env, p.Stderr)
	h.Docker = where.Docker
	h.DockerIsGuessed = where.DockerIsGuessed()
	h.Where = where
	return h
}

// Locate reads Nomad's configuration, and sets Where. Only a wrong flag is an error.
func (p *Program) Locate() error {
	if err := p.Named.Check(); err != nil {
		return command.Usage(err)
	}
	p.Where = conflist.Locate(p.Named, p.Getenv)
	p.Where.Schema = p.Features.Schema()
	p.Where.Providers = reconcile.Implementing[conflist.Provider](p.Features)
	return nil
}

// WarnOfNomadFaults prints what Locate could not read.
func (p *Program) WarnOfNomadFaults() {
	for _, warning := range p.Where.Warnings() {
		p.Notef("%s", warning)
	}
}

// RequireConflistDirs is for a command that acts on the conflists, and so must not read a
// guessed directory.
func (p *Program) RequireConflistDirs() error {
	if err := p.Where.RequireConflistDirs(); err != nil {
		return command.Usagef("%w; correct that, or give --config-dir", err)
	}
	return nil
}

// Conflists loads them, unless their directory is a guess.
func (p *Program) Conflists() ([]*conflist.File, error) {
	if err := p.RequireConflistDirs(); err != nil {
		return nil, err
	}
	return p.Where.Conflists()
}
