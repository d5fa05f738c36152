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

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// StandIn is a feature that serves calls made through a link with the name of a stock plugin.
type StandIn interface {
	// StandsInFor returns those names.
	StandsInFor() []string
	// About is what such a link prints when it is run with no command.
	About(name string) string
	// Real finds the stock plugin itself.
	Real(name string, dirs []string) (string, error)
	// Accept returns the options of a call, and the work that serves it. That may still answer
	// attach.ErrNotOurs.
	Accept(schema config.Schema, path string, call config.Call, input config.Object) (config.Options, attach.Work)
}

// runAs serves one CNI call made through such a link. A call that is not for a network that we
// serve goes to the real plugin as it came.
func (p Process) runAs(standIn StandIn, path string) int {
	name := filepath.Base(path)
	call, callErr := config.ParseCall(p.Getenv)
	prepareRuntime(call.Command)
	input, _ := p.readInput(callErr == nil && call.Command != config.Version) // a short read fails to parse
	entry, parseErr := config.ParseObject(input)
	nested := p.isNested(call)
	// The real plugin would leave an interface behind that no DEL can name.
	if errors.Is(callErr, config.ErrUnusableName) && !nested {
		return p.reply(call.Command, input, nil, callErr)
	}
	understood := callErr == nil && parseErr == nil && entry.Name() != "" && speaksOurVersion(call, entry, input)
	if !understood || nested || call.Command == config.Version {
		return p.passOn(standIn, name, call, input)
	}
	config.Set(entry, "type", name)

	noted := history.Call{Call: call, Network: entry.Name()}
	if name != config.TypeBridge {
		noted.Step = name
	}
	options, work := standIn.Accept(p.Features.Schema(), path, call, entry)
	status, err := p.serve(noted, input, options, func(ctx context.Context, h *reconcile.Host) error {
		return work(ctx, h, p.deliverer(ctx, replyVersion(input)))
	})
	if errors.Is(err, attach.ErrNotOurs) {
		return p.passOn(standIn, name, call, input)
	}
	return status
}

// isNested reports whether we are the delegate of another call of ours, as happens if the binary is
// replaced during that call.
func (p Process) isNested(call config.Call) bool {
	if call.Reattach != nil { // we are the runtime too, and as that leave the tag empty
		return p.Getenv(chain.TagVariable) != ""
	}
	return slices.ContainsFunc(p.Env, func(v string) bool { return strings.HasPrefix(v, chain.TagVariable+"=") })
}

// speaksOurVersion reports whether the input names a version that we know, and that has the call's command.
func speaksOurVersion(call config.Call, entry config.Object, input []byte) bool {
	version := replyVersion(input)
	spoken, _ := entry.Lookup("cniVersion")
	return string(spoken) == `"`+version+`"` && version >= introduced[call.Command]
}

// passOn runs the real plugin with our input, environment and output.
func (p Process) passOn(standIn StandIn, name string, call config.Call, input []byte) int {
	path, err := standIn.Real(name, call.Path)
	if err != nil && call.Command == config.Version {
		return p.reply(call.Command, input, versionDocument(input), nil)
	}
	if err != nil {
		return p.reply(call.Command, input, nil, cnierr.Delegate.Wrap(err))
	}
	// Pdeathsig fires when the forking thread ends, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd := exec.CommandContext(context.Background(), path)
	cmd.Env = p.Env
	cmd.Stdin = bytes.NewReader(input)
	cmd.Stdout = p.Stdout
	cmd.Stderr = p.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	err = cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.Exited() {
		return cmd.ProcessState.ExitCode()
	}
	return p.reply(call.Command, input, nil, cnierr.Delegate.Wrap(err))
}
