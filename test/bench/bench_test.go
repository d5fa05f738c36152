// Package bench times whole calls of the stock chain, netavark, our two backends
// under either driver, and a bare program that is the floor, side by side.
// docs/performance.md describes the flags.
//
// Without -bench-run it runs the same code at a tiny scale, as a test of the
// harness that asserts nothing about time.
package bench

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// resultsVariable names the directory in which sandboxes leave their figures.
const resultsVariable = "BENCH_RESULTS"

func TestMain(m *testing.M) { lab.Main(m) }

func TestBench(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	// Each sandbox runs this function again, to reach its one subtest.
	if dir := os.Getenv(resultsVariable); dir != "" {
		measureAll(t, p, dir)
		return
	}
	dir := t.TempDir()
	// t.Setenv would forbid the parallel subtests that sandboxes are.
	if err := os.Setenv(resultsVariable, dir); err != nil { //nolint:usetesting // see above
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.Unsetenv(resultsVariable) })

	r := report{plan: p, machine: describeMachine(t.Context())}
	measureAll(t, p, dir)
	if r.results, err = readResults(dir); err != nil {
		t.Fatal(err)
	}
	if !p.timed {
		checkReport(t, r)
		return
	}
	fmt.Printf("\n%s\n", r.markdown())
	if !p.publish || t.Failed() || !r.complete() {
		fmt.Println("This was not a full run, so docs/ is unchanged.")
		return
	}
	if err := r.publish(filepath.Join(lab.Root(), "docs")); err != nil {
		t.Fatal(err)
	}
	fmt.Printf("Wrote docs/%s and docs/%s.\n", pageFile, chartFile)
}

// measureAll has the contenders take turns, so that figures to be compared are
// close in time and a machine whose speed drifts treats them alike.
func measureAll(t *testing.T, p plan, dir string) {
	t.Helper()
	for _, s := range p.scenarios {
		for round := range p.roundsOf(s) {
			for _, c := range p.contenders {
				name := fmt.Sprintf("%s-%d-%s", s, round+1, c)
				// The outer subtest waits for the parallel one inside it.
				t.Run(name, func(t *testing.T) {
					t.Run("host", func(t *testing.T) {
						if !lab.Isolate(t) {
							return
						}
						h := newHost(t, p, c)
						s.run(h)
						data, err := json.Marshal(h.figures)
						h.Must(err)
						h.Write(filepath.Join(dir, name+".json"), string(data), 0o600)
					})
				})
			}
		}
	}
}

func readResults(dir string) (results, error) {
	files, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var all results
	for _, file := range files {
		data, err := os.ReadFile(filepath.Join(dir, file.Name()))
		if err != nil {
			return nil, err
		}
		var some results
		if err := json.Unmarshal(data, &some); err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
		all = all.pool(some)
	}
	return all, nil
}
