package bench

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// oneView is a source of facts for `policy graph`.
type oneView struct {
	inspect.Source
	view inspect.View
}

func (s oneView) View(context.Context, inspect.ViewFlags) (inspect.View, error) { return s.view, nil }

// lineCounter stands in for a command's output. It also notes the largest heap that it sees.
type lineCounter struct {
	lines, writes int
	heap          uint64
}

func (c *lineCounter) Write(text []byte) (int, error) {
	c.lines += bytes.Count(text, []byte{'\n'})
	if c.writes%256 == 0 {
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		c.heap = max(c.heap, stats.HeapAlloc)
	}
	c.writes++
	return len(text), nil
}

// ringPolicy has a rule for each of the first jobs, which takes a port from the job before it.
func ringPolicy(t *testing.T, rules int, portOf func(rule int) int) *spec.Policy {
	t.Helper()
	list := []string{`{"select": {"namespace": "*"}, "ingress": []}`}
	for i := range rules - 1 {
		list = append(list, fmt.Sprintf(`{"select": {"namespace": "team-%d", "job": "job-%d"},
			"ingress": [{"from": [{"namespace": "*", "job": "job-%d"}], "ports": [%d]}]}`, i%20, i, (i+1)%20, portOf(i)))
	}
	p, err := spec.Parse(`{"version": 1, "rules": [` + strings.Join(list, ",") + "]}")
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// TestPolicyCostOfPreviews runs the commands' own code on made-up jobs, without a host.
func TestPolicyCostOfPreviews(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	sizes, rules := []int{2000, 20_000}, spec.MaxRules
	if !p.timed {
		sizes, rules = []int{20}, 10
	}
	inForce := ringPolicy(t, rules, func(int) int { return 80 })
	oneEdit := ringPolicy(t, rules, func(rule int) int { return 81 - min(rule, 1) })
	allEdited := ringPolicy(t, rules, func(int) int { return 81 })

	rows := [][]string{{"", "Jobs", "Lines", "Processor time (ms)", "Heap (MB)"}}
	for _, jobs := range sizes {
		realm := spec.Realm{Families: []model.Family{model.IPv4}}
		for i := range jobs {
			realm.Members = append(realm.Members, spec.Member{Job: model.Job{Namespace: fmt.Sprint("team-", i%20), ID: fmt.Sprint("job-", i)}})
		}
		measure := func(title string, draft *spec.Policy, run func(inspect.Commands, inspect.View) error, wantLines int) {
			var out lineCounter
			view := inspect.View{Evaluator: draft.In(realm, nil), InForce: inForce}
			program := &command.Program{Timeout: time.Minute, Process: command.Process{Stdout: &out, Stderr: &bytes.Buffer{}}}
			runtime.GC()
			start := processorTime(unix.CLOCK_PROCESS_CPUTIME_ID)
			if err := run(inspect.Commands{Program: program, Source: oneView{view: view}}, view); err != nil || out.lines != wantLines {
				t.Fatalf("%s: %d lines, want %d: %v", title, out.lines, wantLines, err)
			}
			took := (processorTime(unix.CLOCK_PROCESS_CPUTIME_ID) - start).Seconds() * 1000
			rows = append(rows, []string{title, fmt.Sprint(jobs), fmt.Sprint(out.lines), rounded(took), rounded(float64(out.heap) / 1e6)})
		}
		measure("Dry run, one rule changed", oneEdit, printChange, 1+2)
		measure("Dry run, every rule changed", allEdited, printChange, 1+2*(rules-1))
		measure("`graph`", inForce, printGraph, 1+(jobs+2)+2*jobs+(rules-1))
		if jobs == sizes[0] {
			measure("`graph`, empty policy", &spec.Policy{}, printGraph, 1+(jobs+2)+jobs*(jobs+3))
		}
	}
	if p.timed {
		fmt.Printf("\n%s\n", table(rows))
	}
}

func printChange(c inspect.Commands, v inspect.View) error { return c.PrintChange(v.Change()) }

func printGraph(c inspect.Commands, _ inspect.View) error {
	root := &cobra.Command{}
	root.AddCommand(c.All()...)
	root.SetArgs([]string{"graph"})
	return root.Execute()
}
