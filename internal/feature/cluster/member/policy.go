package member

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
)

// policyItem is the item of the variable that holds the policy's text.
const policyItem = "policy"

// followPolicy keeps the network's policy file equal to its variable, and in force. After
// each look it sends what is wrong, or nil.
func followPolicy(ctx context.Context, a duty.Agent, n *config.Network, outcomes chan<- error) {
	const rest = 200 * time.Millisecond // a variable that does not exist changes with every other
	await(ctx, n.Cluster, func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		v, index, err := client.AwaitVariable(ctx, n.Cluster.PolicyVariable, after)
		if err != nil {
			return 0, 0, err
		}
		text, fault := policyIn(n.Cluster.PolicyVariable, v)
		if fault == nil {
			a.Work(ctx, "policy of "+n.Name, func(ctx context.Context, h *reconcile.Host) { err = install(ctx, a, h, n.PolicyFile, text) })
		}
		if err == nil {
			send(ctx, outcomes, fault)
		}
		return index, rest, err
	}, func(err error) { send(ctx, outcomes, err) })
}

func policyIn(path string, v nomad.Variable) (string, error) {
	problem := func(format string, args ...any) error {
		return cluster.Problemf(cluster.PolicyProblem, fmt.Sprintf("the last good policy stays in force until you run `nomad var put -force %s %s=@FILE`", path, policyItem),
			"variable %s %s", path, fmt.Sprintf(format, args...))
	}
	item, given := v.Items[policyItem]
	switch {
	case v.Index == 0:
		return "", problem("does not exist")
	case !given:
		return "", problem("has no item %q", policyItem)
	}
	text := string(files.DecodeText([]byte(item)))
	if _, err := spec.Parse(text); err != nil {
		return "", problem("is not a valid policy: %v", err)
	}
	return text, nil
}

func install(ctx context.Context, a duty.Agent, h *reconcile.Host, file, text string) error {
	if old, _, err := h.ReadPolicy(file); err != nil || old != text {
		if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o700), files.Replace(file, []byte(text), 0o644)); err != nil {
			return cluster.Problemf(cluster.PolicyProblem, "name a policyFile that root can write", "cannot keep the policy: %v", err)
		}
		a.Log.Info("took a new policy from its variable", "file", file)
	}
	if !h.PolicyChanged() {
		return nil
	}
	out, _, err := heal.RepairRunning(ctx, h, reconcile.Edit{})
	if out != nil {
		err = errors.Join(err, out.RulesErr())
	}
	return err
}
