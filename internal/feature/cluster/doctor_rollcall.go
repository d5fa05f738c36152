package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
)

// askAgents holds a roll call of the agents that own the subnets. It runs the agent's program
// for that, since this one has no HTTP client.
func askAgents(ctx context.Context, x *survey.Survey, network string, subnets []netip.Prefix) (map[netip.Prefix]Answer, error) {
	const patience = 15 * time.Second
	if len(subnets) == 0 {
		return nil, nil
	}
	program, err := duty.FindProgram(x.PluginDirs)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// The program exits with 1 for any problem in the cluster, and prints its list all the same.
	out, err := exec.CommandContext(ctx, program, rollCallArgs(x, network, subnets)...).Output()
	var listings []Listing
	decodeErr := json.Unmarshal(out, &listings)
	if decodeErr != nil || len(listings) != 1 {
		return nil, fmt.Errorf("%s nodes: %w", agentName, cmp.Or(err, errors.New("it printed no list")))
	}
	answers := map[netip.Prefix]Answer{}
	for _, n := range listings[0].Nodes {
		if n.Agent == "" && len(listings[0].Problems) > 0 {
			return nil, errors.New(listings[0].Problems[0].Cause)
		}
		for _, subnet := range n.Subnets {
			answers[subnet] = n.Agent
		}
	}
	return answers, nil
}

func rollCallArgs(x *survey.Survey, network string, subnets []netip.Prefix) []string {
	args := append([]string{"nodes", "--ask", "--json", "--network", network}, x.NomadArgs()...)
	for _, file := range x.Files {
		if file.Name == network {
			args = append(args, "--config-dir", filepath.Dir(file.Path))
		}
	}
	for _, subnet := range subnets {
		args = append(args, subnet.String())
	}
	return args
}
