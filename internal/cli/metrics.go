package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/atomicfile"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/doctor"
	"nomad-bridge-cni/internal/facts"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/reconcile"
	"nomad-bridge-cni/internal/repair"
	"nomad-bridge-cni/internal/version"
)

// gauge is one metric in Prometheus's text format. Its series are keyed by their
// labels, so none can appear twice, which would fail the whole scrape.
type gauge struct {
	name, help string
	series     map[string]float64
}

func newGauge(name, help string) *gauge {
	return &gauge{"nomad_bridge_cni_" + name, help, map[string]float64{}}
}

// add adds to a series. labels are names and values in turn.
func (g *gauge) add(value float64, labels ...string) {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	var pairs []string
	for pair := range slices.Chunk(labels, 2) {
		pairs = append(pairs, pair[0]+`="`+escape.Replace(strings.ToValidUTF8(pair[1], "\ufffd"))+`"`)
	}
	g.series["{"+strings.Join(pairs, ",")+"}"] += value
}

func (g *gauge) String() string {
	lines := []string{"# HELP " + g.name + " " + g.help, "# TYPE " + g.name + " gauge"}
	for _, labels := range slices.Sorted(maps.Keys(g.series)) {
		lines = append(lines, g.name+labels+" "+strconv.FormatFloat(g.series[labels], 'g', -1, 64))
	}
	return strings.Join(lines, "\n") + "\n"
}

func (a *app) writeMetrics(ctx context.Context, h *reconcile.Host, path string) error {
	files, err := a.conflists()
	if err != nil {
		return err
	}
	seen, err := repair.Inspect(ctx, h)
	if err != nil {
		return err
	}
	var networks []model.Network
	for _, f := range files {
		if f.InForce() && f.Network != nil {
			networks = append(networks, facts.Plan(ctx, h.Store, f.Network, config.Call{}).Network)
		}
	}
	networks = append(networks, seen.InForce()...)
	pools, err := doctor.Pools(networks)
	// Drift that could not be measured must not be published as none.
	if err := errors.Join(err, seen.Err); err != nil {
		return err
	}
	text := metricsOf(networks, pools, seen)
	if path == "" {
		_, err = fmt.Fprint(a.Stdout, text)
		return err
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return usagef("--output: %s is not a regular file; name one to replace", path)
	}
	// node_exporter does not run as root.
	if err := atomicfile.Write(path, []byte(text), 0o644); err != nil {
		return fmt.Errorf("--output: %w", err)
	}
	return nil
}

func metricsOf(networks []model.Network, pools []doctor.PoolUse, seen *repair.Inspection) string {
	info := newGauge("build_info", "The release of the plugin.")
	info.add(1, "version", version.Version)

	size := newGauge("pool_addresses", "Addresses that host-local can lease.")
	leased := newGauge("pool_leased_addresses", "Addresses that host-local has leased.")
	for _, pool := range pools {
		size.add(pool.Size, "network", pool.Network, "subnet", pool.Subnet.String())
		leased.add(float64(pool.Leased), "network", pool.Network, "subnet", pool.Subnet.String())
	}

	attachments := newGauge("attachments", "Attachments, by whether their owner lives.")
	jobs := newGauge("job_attachments", "Attachments of running containers, by Nomad job.")
	for _, n := range networks {
		for _, state := range []ownerState{ownerAlive, ownerDead, ownerPending} {
			attachments.add(0, "network", n.Name, "owner", string(state))
		}
	}
	for _, at := range attachmentsOf(seen.Roster) {
		attachments.add(1, "network", at.Network, "owner", string(at.Owner))
		// Prometheus itself sets a label named "job".
		if at.Owner == ownerAlive && at.Job != "" {
			jobs.add(1, "network", at.Network, "nomad_namespace", at.Namespace, "nomad_job", at.Job)
		}
	}

	drift := newGauge("drift", "Differences between the host and the records, which repair would mend.")
	for _, kind := range model.DriftKinds {
		drift.add(0, "kind", string(kind))
	}
	for _, d := range seen.Drift {
		drift.add(1, "kind", string(d.Kind))
	}

	lost := newGauge("admin_rules_lost", "The operator's rules that a flush has taken from an admin chain.")
	for _, shared := range seen.Rules.Chains {
		if shared.AdminChain != "" {
			lost.add(0, "chain", shared.AdminChain)
		}
	}
	for _, chain := range seen.AdminChains {
		lost.add(float64(len(chain.Lost)), "chain", chain.Name)
	}
	return fmt.Sprintf("%s%s%s%s%s%s%s", info, size, leased, attachments, jobs, drift, lost)
}
