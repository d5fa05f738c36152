package member

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
)

// policyItem is the item of the variable that holds the policy's text.
const policyItem = "policy"

// policyChecker is the feature that knows what a valid policy is.
type policyChecker interface {
	CheckPolicy(text string) error
}

// followPolicy keeps the network's policy file equal to its variable, and in force. After
// each look it sends what is wrong, or nil.
func followPolicy(ctx context.Context, a duty.Agent, n *config.Network, outcomes chan<- error) {
	const rest = 200 * time.Millisecond // the wait for a missing variable ends whenever any other variable changes
	settings := cluster.SettingsOf(n)
	checkers := reconcile.Implementing[policyChecker](a.Features)
	stored := cluster.FilesIn(a.Store)
	taken := stored.TakenPolicy(n.Name)

	repeat(ctx, settings, func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		v, index, err := client.AnyServer().AwaitVariable(ctx, settings.PolicyVariable, after)
		if err != nil {
			return 0, 0, err
		}
		text, fault := policyIn(settings.PolicyVariable, v, taken, checkers)
		if fault == nil {
			taken = cluster.TakenPolicy{Path: settings.PolicyVariable, Index: v.Index, Written: v.Written}
			warn(a.Log, "cannot note which policy has been taken", stored.PutTakenPolicy(n.Name, taken))
			a.Work(ctx, "policy of "+n.Name, func(ctx context.Context, h *reconcile.Host) {
				err = install(ctx, a, h, settings.PolicyFile, text)
			})
		}
		if err == nil {
			send(ctx, outcomes, fault)
		}
		return index, rest, err
	}, func(err error) { send(ctx, outcomes, err) })
}

// policyIn returns the text of the policy in the variable at path, if that is valid, and not
// older than the one that has been taken.
func policyIn(path string, v nomad.Variable, taken cluster.TakenPolicy, checkers []policyChecker) (string, error) {
	fix := fmt.Sprintf("the last good policy stays in force until you run `nomad-bridge policy push --variable %s FILE`", path)
	problem := func(format string, args ...any) error {
		return topology.Problemf(topology.PolicyProblem, fix, "variable %s %s", path, fmt.Sprintf(format, args...))
	}
	item, given := v.Items[policyItem]
	// Rebuilt servers start with low indexes, and a leader's clock may be behind. Only a restore does both.
	wentBack := taken.Path == path && v.Index < taken.Index && v.Written < taken.Written
	switch {
	case v.Index == 0:
		return "", problem("does not exist")
	case wentBack:
		return "", problem("is older than the policy in force, as after a snapshot has been restored")
	case !given:
		return "", problem("has no item %q", policyItem)
	}
	text := string(textfile.Decode([]byte(item)))
	for _, checker := range checkers {
		if err := checker.CheckPolicy(text); err != nil {
			return "", problem("is not a valid policy: %v", err)
		}
	}
	return text, nil
}

// install writes the policy to its file, and brings that into force.
func install(ctx context.Context, a duty.Agent, h *reconcile.Host, file, text string) error {
	if old, err := textfile.ReadRegular(file, len(text)); err != nil || string(old) != text {
		if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o700), files.Replace(file, []byte(text), 0o644)); err != nil {
			return topology.Problemf(topology.PolicyProblem, "name a policyFile that root can write", "cannot keep the policy: %v", err)
		}
		a.Log.Info("took a new policy from its variable", "file", file)
	}
	watchers := reconcile.Implementing[duty.InputWatcher](h.Features)
	if !slices.ContainsFunc(watchers, func(w duty.InputWatcher) bool { return w.InputChanged(h) }) {
		return nil
	}
	out, _, err := heal.RepairRunning(ctx, h)
	if out != nil {
		err = errors.Join(err, out.RulesErr())
	}
	return err
}
