package driver

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// Plugins is the driver that runs the CNI plugins that records name. It is not safe for concurrent use.
type Plugins struct {
	// Env and Stderr are the plugins' environment and standard error.
	Env    []string
	Stderr io.Writer
	Log    *slog.Logger
	// early may have the first plugin of an ADD loaded already.
	early *chain.Runner
}

// Runner returns the way to call a record's plugins.
func (p *Plugins) Runner(rec *model.Attachment, netns string) *chain.Runner {
	return &chain.Runner{
		ContainerID: rec.ContainerID, Netns: netns, Path: rec.Path, Version: rec.CNIVersion,
		Env: p.Env, Stderr: p.Stderr, Tag: rec.Tag,
	}
}

// FindDelegates checks that every program that the plan's ADD would run is there.
func FindDelegates(p *plan.Plan) (err error) {
	for _, program := range p.Programs() {
		if _, findErr := chain.Find(program.Name, p.Call.Path); findErr != nil {
			err = errors.Join(err, cnierr.Config.Errorf("%s.type: %w", program.Field, findErr))
		}
	}
	return err
}

// Prestart loads the first plugin of the ADD whose record will have this tag, while
// the caller prepares. Call discard when Add has returned or will not be called.
//
// Without it an ADD with delegates and nftables takes 5% longer, and 11% among 250 containers.
func (p *Plugins) Prestart(cfg *config.Network, call config.Call, tag string) (discard func()) {
	step, ok := plan.FirstStep(cfg, call)
	if !ok {
		return func() {}
	}
	p.early = p.Runner(&model.Attachment{ContainerID: call.ContainerID, Path: call.Path, CNIVersion: cfg.CNIVersion, Tag: tag}, call.Netns)
	return p.early.Prestart(step)
}

// Add implements Driver.
func (p *Plugins) Add(ctx context.Context, rec *model.Attachment, netns *sandbox.Netns, prev *current.Result) (*current.Result, error) {
	runner := p.early
	if runner == nil || runner.Tag != rec.Tag {
		runner = p.Runner(rec, netns.Path)
	}
	// IgnoreRouters changes a default of the namespace, which is put back once its step has run.
	restore := func() error { return nil }
	runner.BeforeAdd = func(step chain.Step) (err error) {
		if err := restore(); err != nil {
			return err
		}
		if iface := rec.Interface(step.IfName); iface != nil && iface.IgnoreRouters && step.Type == config.TypeBridge {
			restore, err = netns.IgnoreRouters()
		}
		return err
	}
	res, err := runner.Add(ctx, rec.Steps, prev)
	if failure, ok := errors.AsType[*chain.Error](err); ok {
		rec.Steps = failure.Left
	}
	return res, errors.Join(classify(err), restore())
}

// Del implements Driver.
func (p *Plugins) Del(ctx context.Context, rec *model.Attachment, netns string) (err error) {
	if len(rec.Steps) == 0 {
		return nil
	}
	prev, _ := result.Decode(rec.Result) // nil if ADD never got that far
	runner := p.Runner(rec, netns)
	var failed []chain.Step
	for _, step := range slices.Backward(rec.Steps) {
		stepErr := classify(runner.Del(ctx, []chain.Step{step}, prev))
		switch {
		case errors.Is(stepErr, errNoDHCPDaemon): // it keeps leases in memory only
			p.Log.Warn("the DHCP lease is left to expire", "error", cnierr.Message(stepErr))
		case stepErr != nil:
			failed = slices.Insert(failed, 0, step)
			err = errors.Join(err, stepErr)
		}
	}
	rec.Steps = failed
	return err
}

// Check implements Driver.
func (p *Plugins) Check(ctx context.Context, rec *model.Attachment, netns string) error {
	// The record describes the work of these plugins, so it is verified without them.
	described := []string{config.TypeBridge, config.TypeMacvlan, config.TypeIPvlan, config.TypePTP, config.TypePortmap}
	steps := slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool { return slices.Contains(described, s.Type) })
	res, _ := result.Decode(rec.Result)
	return p.Runner(rec, netns).Check(ctx, steps, res)
}

// ruleSteps returns the calls whose rules we cannot write ourselves.
func ruleSteps(rec *model.Attachment) []chain.Step {
	return slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool {
		return s.Type != config.TypeFirewall && (s.Type != config.TypePortmap || !rec.Ports.Opaque)
	})
}

// HasRules implements Driver.
func (p *Plugins) HasRules(rec *model.Attachment) bool { return len(ruleSteps(rec)) > 0 }

// Restore implements Driver.
func (p *Plugins) Restore(ctx context.Context, rec *model.Attachment) error {
	res, err := result.Decode(rec.Result)
	if err != nil {
		return err
	}
	runner := p.Runner(rec, rec.Sandbox.Path)
	for _, step := range ruleSteps(rec) {
		if step.Type == config.TypePortmap && rec.Ports.Backend == model.NFTables {
			// That backend of the stock plugin would add its rules a second time.
			err = errors.Join(err, runner.Del(ctx, []chain.Step{step}, res))
		}
		_, addErr := runner.Add(ctx, []chain.Step{step}, res)
		err = errors.Join(err, addErr)
	}
	return err
}
