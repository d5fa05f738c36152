package bench

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// The sizes that the targets are stated for.
const (
	busyHost   = 250
	fullHost   = 1000
	manyPorts  = 1000
	burstSize  = 64
	manyFlows  = 50000
	slowPorts  = 100 // where the peers stop
	usualPorts = 2
	usualFlows = 200
)

// plan says what to measure, and how often.
type plan struct {
	// timed is false for the test of the harness. publish is true for a full run.
	timed, publish bool

	contenders        []contender
	scenarios         []scenario
	containers, ports []int
	parallel, flows   int
	// rounds is how many hosts each contender gets in a short scenario.
	rounds int
	// On one host, a figure gets this many samples, or as many as start within budget.
	samples int
	budget  time.Duration
	// window is the length of one sample of the connection rate.
	window time.Duration
}

func fullPlan() plan {
	return plan{
		timed: true, contenders: allContenders, scenarios: allScenarios,
		containers: []int{busyHost, fullHost}, ports: []int{1, slowPorts, manyPorts}, parallel: burstSize, flows: manyFlows,
		rounds: 5, samples: 25, budget: 4 * time.Second, window: 100 * time.Millisecond,
	}
}

func tinyPlan() plan {
	return plan{
		contenders: allContenders, scenarios: allScenarios,
		containers: []int{1}, ports: []int{3}, parallel: 2, flows: 2 * usualFlows,
		rounds: 1, samples: 1, budget: time.Minute, window: time.Millisecond,
	}
}

func init() { defineFlags(flag.CommandLine) }

func defineFlags(flags *flag.FlagSet) {
	flags.Bool("bench-run", false, "run the benchmark; without another -bench- flag, also rewrite docs/performance.md")
	flags.String("bench-contenders", "", "any of stock,netavark,iptables,nftables,builtin-iptables,builtin-nftables,routed,floor")
	flags.String("bench-scenarios", "", "any of empty,containers,ports,parallel,conntrack")
	flags.String("bench-containers", "", "numbers of running containers, such as 250,1000")
	flags.String("bench-ports", "", "numbers of ports on one container, such as 1,1000")
	flags.String("bench-parallel", "", "number of parallel ADDs")
	flags.String("bench-flows", "", "size of the large conntrack table")
	flags.String("bench-samples", "", "number of samples for each figure on one host, however long they take")
}

func planFromFlags(flags *flag.FlagSet) (plan, error) {
	p := tinyPlan()
	if flags.Lookup("bench-run").Value.String() == "true" {
		p = fullPlan()
		p.publish = true
	}
	var errs []error
	flags.Visit(func(f *flag.Flag) {
		if key, ours := strings.CutPrefix(f.Name, "bench-"); ours && key != "run" {
			p.publish = false
			if err := p.set(key, f.Value.String()); err != nil {
				errs = append(errs, fmt.Errorf("-%s: %w", f.Name, err))
			}
		}
	})
	if netavarkPath() == "" {
		p.contenders = slices.DeleteFunc(slices.Clone(p.contenders), func(c contender) bool { return c == netavark })
	}
	if len(p.contenders) == 0 && len(errs) == 0 {
		return p, errors.New("-bench-contenders: set NETAVARK to the path of a netavark binary")
	}
	return p, errors.Join(errs...)
}

// roundsOf returns how often a scenario runs. Only the one that the most targets
// rest on is short enough to repeat.
func (p *plan) roundsOf(s scenario) int {
	if s == emptyScenario {
		return p.rounds
	}
	return 1
}

func netavarkPath() string { return os.Getenv("NETAVARK") }

func (p *plan) set(key, value string) (err error) {
	switch key {
	case "contenders":
		p.contenders, err = choose(value, allContenders)
	case "scenarios":
		p.scenarios, err = choose(value, allScenarios)
	case "containers":
		p.containers, err = numbers(value, 1, fullHost) // a bridge has 1,023 ports
	case "ports":
		p.ports, err = numbers(value, 1, manyPorts)
	case "parallel":
		p.parallel, err = number(value, 1, busyHost)
	case "flows":
		p.flows, err = number(value, usualFlows, 4*manyFlows)
	case "samples":
		p.samples, err = number(value, 1, 500)
		p.budget = time.Hour
	}
	return err
}

// choose returns the members of all that a comma-separated list names.
func choose[T ~string](list string, all []T) ([]T, error) {
	names := strings.Split(list, ",")
	for _, name := range names {
		if !slices.Contains(all, T(name)) {
			return nil, fmt.Errorf("%q is not one of %v", name, all)
		}
	}
	return slices.DeleteFunc(slices.Clone(all), func(member T) bool { return !slices.Contains(names, string(member)) }), nil
}

func number(text string, least, most int) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("%q is not a number from %d to %d", text, least, most)
	}
	return n, nil
}

func numbers(list string, least, most int) ([]int, error) {
	var all []int
	for text := range strings.SplitSeq(list, ",") {
		n, err := number(text, least, most)
		if err != nil {
			return nil, err
		}
		all = append(all, n)
	}
	slices.Sort(all)
	return slices.Compact(all), nil
}

func TestOnlyAFullRunPublishes(t *testing.T) {
	for _, c := range []struct {
		args    string
		publish bool
		refusal string
	}{
		{args: ""},
		{args: "-bench-run", publish: true},
		{args: "-bench-run -bench-contenders=stock"},
		{args: "-bench-run -bench-samples=3"},
		{args: "-bench-run -bench-scenarios=port", refusal: `-bench-scenarios: "port" is not one of`},
		{args: "-bench-run -bench-containers=1,2000", refusal: `-bench-containers: "2000" is not a number from 1 to 1000`},
	} {
		flags := flag.NewFlagSet("bench", flag.ContinueOnError)
		defineFlags(flags)
		if err := flags.Parse(strings.Fields(c.args)); err != nil {
			t.Fatal(err)
		}
		p, err := planFromFlags(flags)
		if p.publish != c.publish || (err == nil) != (c.refusal == "") || (err != nil && !strings.Contains(err.Error(), c.refusal)) {
			t.Errorf("%q: publish is %v with error %v, want %v with %q", c.args, p.publish, err, c.publish, c.refusal)
		}
	}
}
