package plugin

import (
	"bytes"
	"context"
	"errors"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/attach"
	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/dropin"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// RunAs serves one CNI call made under the name of a stock plugin. A call that
// is not for a network that we serve goes to the real plugin as it came.
func RunAs(name string, p Process) int {
	call, callErr := config.ParseCall(p.Getenv)
	input, _ := p.readInput(callErr == nil && call.Command != config.Version) // a short read fails to parse
	entry, parseErr := config.ParseObject(input)
	version := replyVersion(input)
	spoken, _ := entry.Lookup("cniVersion")
	// We are someone's delegate if the binary was replaced during that call.
	nested := slices.ContainsFunc(p.Env, func(v string) bool { return strings.HasPrefix(v, chain.TagVariable+"=") })
	if callErr != nil || parseErr != nil || nested || call.Command == config.Version ||
		entry.Name() == "" || string(spoken) != `"`+version+`"` || version < introduced[call.Command] {
		return p.passOn(name, call, input)
	}
	config.Set(entry, "type", name)

	step := attach.Step{Call: call, Input: entry, Settings: dropin.ReadSettings()}
	foreign := false
	output, err := p.withEngine(call, step.Settings.Options, func(ctx context.Context, engine *attach.Engine) ([]byte, error) {
		res, err := serveStep(ctx, engine, name, step)
		if foreign = errors.Is(err, attach.ErrNotOurs); foreign {
			return nil, nil
		}
		if res == nil || err != nil {
			return nil, err
		}
		return result.Encode(res, version)
	})
	if foreign {
		return p.passOn(name, call, input)
	}
	return p.reply(call.Command, input, output, err)
}

func serveStep(ctx context.Context, engine *attach.Engine, name string, step attach.Step) (*current.Result, error) {
	switch name {
	case config.TypeLoopback:
		return engine.Loopback(step)
	case config.TypeBridge:
		return engine.Bridge(ctx, step)
	}
	prev, chained := step.Input.Lookup("prevResult")
	if step.Call.Command == config.Add && !chained {
		return nil, attach.ErrNotOurs // the real plugin has the words for that
	}
	if err := engine.Amend(ctx, step); err != nil || step.Call.Command != config.Add {
		return nil, err
	}
	return result.Decode(prev)
}

// passOn runs the real plugin with our input, environment and output.
func (p Process) passOn(name string, call config.Call, input []byte) int {
	path, err := dropin.Real(name, call.Path)
	if err != nil && call.Command == config.Version {
		return p.reply(call.Command, input, versionDocument(input), nil)
	}
	if err == nil {
		cmd := exec.CommandContext(context.Background(), path)
		cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = p.Env, bytes.NewReader(input), p.Stdout, p.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		if err = cmd.Run(); cmd.ProcessState != nil && cmd.ProcessState.Exited() {
			return cmd.ProcessState.ExitCode()
		}
	}
	return p.reply(call.Command, input, nil, cnierr.Delegate.Wrap(err))
}
