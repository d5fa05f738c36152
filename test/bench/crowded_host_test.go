package bench

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const (
	// crowdedVariable names the directory in which sandboxes leave their timings.
	crowdedVariable = "BENCH_CROWDED_RESULTS"
	// crowdedBurst is how many ADDs run at once.
	crowdedBurst = 4
	// processLimit ends a process that a crowd keeps from ever finishing.
	processLimit = 30 * time.Second
)

// crowdedCase is a crowd at one size.
type crowdedCase struct {
	crowd
	size int
}

func (c crowdedCase) id(who contender) string { return fmt.Sprintf("%s-%d-%s", c.name, c.size, who) }

func crowdedCases(p plan) (cases []crowdedCase) {
	if !p.timed {
		return []crowdedCase{{mixedCrowd, mixedCrowd.usual}}
	}
	for _, c := range crowds {
		for _, size := range slices.Compact([]int{c.usual, 10 * c.usual}) {
			cases = append(cases, crowdedCase{c, size})
		}
	}
	return cases
}

// timings holds one contender's samples for one case, in milliseconds.
type timings struct {
	Add, Del, Burst []float64
	// Failed says that a call failed, which ended the measurement.
	Failed bool
}

// TestCrowdedHost compares ours with the stock chain beside each crowd, at its usual
// size and at ten times that. It prints a table and changes no file:
//
//	LAB_STREAM=1 go test ./test/bench -v -timeout 30m -run TestCrowdedHost -bench-run
//
// It honours -bench-contenders and -bench-samples, and -run TestCrowdedHost/busy-rules
// selects one crowd. Without -bench-run it is a test of the harness.
func TestCrowdedHost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	takesNoDelegates := func(c contender) bool { return c == netavark || c == floor || c == routed }
	p.contenders = slices.DeleteFunc(slices.Clone(p.contenders), takesNoDelegates)
	// Each sandbox runs this function again, to reach its one subtest.
	if dir := os.Getenv(crowdedVariable); dir != "" {
		measureCrowds(t, p, dir)
		return
	}
	dir := t.TempDir()
	if err := os.Setenv(crowdedVariable, dir); err != nil { //nolint:usetesting // t.Setenv forbids parallel subtests
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.Unsetenv(crowdedVariable) })

	m := describeMachine(t.Context())
	measureCrowds(t, p, dir)
	table, err := crowdedTable(p, dir)
	if err != nil {
		t.Fatal(err)
	}
	if p.timed {
		fmt.Printf("\n%s\n%s.\n%s.\n%s.\n", table, m.hardware, m.kernel, m.software)
	} else if strings.Contains(table, notMeasured) || strings.Contains(table, callFailed) {
		t.Errorf("figures are missing:\n%s", table)
	}
}

func measureCrowds(t *testing.T, p plan, dir string) {
	t.Helper()
	for _, c := range crowdedCases(p) {
		for _, who := range p.contenders {
			// The outer subtest waits for the parallel one inside it.
			t.Run(c.id(who), func(t *testing.T) {
				t.Run("host", func(t *testing.T) {
					if !lab.Isolate(t) {
						return
					}
					h := newHost(t, p, who)
					c.add(h, c.size)
					data, err := json.Marshal(h.measureCrowded())
					h.Must(err)
					h.Write(filepath.Join(dir, c.id(who)+".json"), string(data), 0o600)
				})
			})
		}
	}
}

// measureCrowded times calls beside one running container. A failure of the stock
// chain is only shown in the table; one of ours also fails the test.
func (h *host) measureCrowded() (samples timings) {
	_, err := h.limitedCall(add, h.container(usualPorts))
	h.repeat(h.plan.samples, func() {
		if err == nil {
			err = h.sampleCycle(&samples)
		}
	})
	h.repeat(3, func() {
		if err == nil {
			err = h.sampleBurst(&samples)
		}
	})
	if samples.Failed = err != nil; samples.Failed && h.contender.ours() {
		h.T.Error(err)
	} else if samples.Failed {
		h.T.Log(err)
	}
	return samples
}

// sampleCycle times an ADD and its DEL. The ADD counts only if the port then answers.
func (h *host) sampleCycle(samples *timings) error {
	c := h.container(usualPorts)
	added, err := h.limitedCall(add, c)
	if err == nil {
		err = h.reach(c)
	}
	if err != nil {
		return err
	}
	samples.Add = append(samples.Add, added)
	deleted, err := h.limitedCall(del, c)
	if err == nil {
		samples.Del = append(samples.Del, deleted)
	}
	return err
}

// sampleBurst times parallel ADDs, which see each other's unfinished work.
func (h *host) sampleBurst(samples *timings) error {
	fresh := h.containers(min(crowdedBurst, h.plan.parallel))
	errs := make([]error, len(fresh))
	var wg sync.WaitGroup
	start := time.Now()
	for i, c := range fresh {
		wg.Go(func() { _, errs[i] = h.limitedCall(add, c) })
	}
	wg.Wait()
	took := time.Since(start)
	if err := errors.Join(errs...); err != nil {
		return err
	}
	for _, c := range fresh {
		if err := h.reach(c); err != nil {
			return err
		}
		if _, err := h.limitedCall(del, c); err != nil {
			return err
		}
	}
	samples.Burst = append(samples.Burst, took.Seconds()*1000)
	return nil
}

// limitedCall returns the milliseconds of a call, and kills a process of it that
// outlasts processLimit.
func (h *host) limitedCall(v verb, c *container) (float64, error) {
	took, err := h.driver.call(v, c, func(cmd *exec.Cmd) error {
		cmd.WaitDelay = time.Second
		if err := cmd.Start(); err != nil {
			return err
		}
		limit := time.AfterFunc(processLimit, func() { _ = cmd.Process.Kill() })
		err := cmd.Wait()
		if !limit.Stop() {
			return fmt.Errorf("%s still ran after %s", v, processLimit)
		}
		return err
	})
	return took.Seconds() * 1000, err
}
