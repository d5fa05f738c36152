package plugin

import (
	"bytes"
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// RunAs serves one CNI call made through a link with the name of a stock plugin. A
// call that is not for a network that we serve goes to the real plugin as it came.
func RunAs(path string, p Process) int {
	name := filepath.Base(path)
	call, callErr := config.ParseCall(p.Getenv)
	prepareRuntime(call.Command)
	input, _ := p.readInput(callErr == nil && call.Command != config.Version) // a short read fails to parse
	entry, parseErr := config.ParseObject(input)
	version := replyVersion(input)
	spoken, _ := entry.Lookup("cniVersion")
	// We are someone's delegate if the binary was replaced during that call.
	nested := slices.ContainsFunc(p.Env, func(v string) bool { return strings.HasPrefix(v, chain.TagVariable+"=") })
	if call.Reattach != nil { // we are the runtime too, and as that set no tag
		nested = p.Getenv(chain.TagVariable) != ""
	}
	// The real plugin would leave an interface behind that no DEL can name.
	if errors.Is(callErr, config.ErrUnusableName) && !nested {
		return p.reply(call.Command, input, nil, callErr)
	}
	if callErr != nil || parseErr != nil || nested || call.Command == config.Version ||
		entry.Name() == "" || string(spoken) != `"`+version+`"` || version < introduced[call.Command] {
		return p.passOn(name, call, input)
	}
	config.Set(entry, "type", name)

	noted := history.Call{Call: call, Network: entry.Name()}
	if name != config.TypeBridge {
		noted.Step = name
	}
	step := dropin.Step{Path: path, Call: call, Input: entry, Settings: dropin.ReadSettings()}
	status, err := p.serve(noted, input, step.Settings.Options, func(ctx context.Context, h *reconcile.Host) error {
		step.Deliver = p.deliverer(ctx, version)
		return step.Serve(ctx, h)
	})
	if errors.Is(err, dropin.ErrNotOurs) {
		return p.passOn(name, call, input)
	}
	return status
}

// passOn runs the real plugin with our input, environment and output.
func (p Process) passOn(name string, call config.Call, input []byte) int {
	path, err := dropin.Real(name, call.Path)
	if err != nil && call.Command == config.Version {
		return p.reply(call.Command, input, versionDocument(input), nil)
	}
	if err == nil {
		// Pdeathsig fires when the forking thread ends, so keep that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		cmd := exec.CommandContext(context.Background(), path)
		cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = p.Env, bytes.NewReader(input), p.Stdout, p.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		if err = cmd.Run(); cmd.ProcessState != nil && cmd.ProcessState.Exited() {
			return cmd.ProcessState.ExitCode()
		}
	}
	return p.reply(call.Command, input, nil, cnierr.Delegate.Wrap(err))
}
