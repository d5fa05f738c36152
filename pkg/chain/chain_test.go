package chain_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

func left(t *testing.T, err error) string {
	t.Helper()
	failure, ok := errors.AsType[*chain.Error](err)
	if !ok {
		t.Fatalf("got %v, want a *chain.Error", err)
	}
	var names []string
	for _, step := range failure.Left {
		names = append(names, step.Type)
	}
	return strings.Join(names, " ")
}

func TestAddPassesResultsOnAndMergesThem(t *testing.T) {
	p := newPlugins(t)
	first, fresh, last := p.step("a", answer("10.0.0.2/24")), p.step("b", answer("10.1.0.2/24")), p.step("c", "")
	fresh.Fresh, fresh.IfName = true, "eth1"
	last.Config = json.RawMessage(`{"rate": 18446744073709551615}`)
	r, err := p.Add(t.Context(), []chain.Step{first, fresh, last}, nil)
	if err != nil {
		t.Fatal(err)
	}
	p.wantCalls("ADD a, ADD b, ADD c")
	if got := fmt.Sprint(result.Addresses(r, "eth0"), result.Addresses(r, "eth1")); got != "[10.0.0.2/24] [10.1.0.2/24]" {
		t.Errorf("addresses: %s", got)
	}
	if strings.Contains(p.read("a.ADD")+p.read("b.ADD"), "prevResult") {
		t.Error("the first step or a fresh one got a prevResult")
	}
	wantText(t, p.read("c.ADD"), "10.0.0.2/24", "10.1.0.2/24", `"rate":18446744073709551615`)
}

func TestFailedAddIsUndoneInReverse(t *testing.T) {
	for failing, want := range []string{
		"ADD a, DEL a",
		"ADD a, ADD b, DEL b, DEL a",
		"ADD a, ADD b, ADD c, DEL c, DEL b, DEL a",
	} {
		t.Run(want, func(t *testing.T) {
			p := newPlugins(t)
			steps := []chain.Step{p.step("a", ""), p.step("b", ""), p.step("c", "")}
			p.step(steps[failing].Type, "fail 7 broken")
			_, err := p.Add(t.Context(), steps, nil)
			wantError(t, err, "delegate "+steps[failing].Type+": ADD: broken")
			p.wantCalls(want)
			if got := left(t, err); got != "" {
				t.Errorf("left: %s", got)
			}
		})
	}
}

func TestRollbackGoesOnPastAFailingDel(t *testing.T) {
	p := newPlugins(t)
	steps := []chain.Step{p.step("a", answer("10.0.0.2/24")), p.step("b", "on DEL && fail 5 stuck"), p.step("c", "on ADD && fail 7 broken")}
	_, err := p.Add(t.Context(), steps, nil)
	wantError(t, err, "broken", "stuck")
	p.wantCalls("ADD a, ADD b, ADD c, DEL c, DEL b, DEL a")
	wantText(t, p.read("a.DEL"), "10.0.0.2/24")
	if cause, _ := errors.AsType[*types.Error](err); cause == nil || cause.Code != 7 || left(t, err) != "b" {
		t.Errorf("cause %v, left %q; want the ADD's code 7, and b", cause, left(t, err))
	}
}

func TestBeforeAddCanFailAStep(t *testing.T) {
	p := newPlugins(t)
	refusal := errors.New("refused")
	p.BeforeAdd = func(step chain.Step) error { return map[string]error{"b": refusal}[step.Type] }
	if _, err := p.Add(t.Context(), []chain.Step{p.step("a", ""), p.step("b", "")}, nil); !errors.Is(err, refusal) {
		t.Errorf("got %v", err)
	}
	p.wantCalls("ADD a, DEL b, DEL a")
}

func TestDelRunsEveryStepAfterItsContextHasEnded(t *testing.T) {
	p := newPlugins(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := p.Del(ctx, []chain.Step{p.step("a", "fail 5 one"), p.step("b", ""), p.step("c", "exec sleep 60")}, nil)
	p.wantCalls("DEL c, DEL b, DEL a")
	if got := left(t, err); got != "a c" {
		t.Errorf("left: %q, want a c", got)
	}
}

func TestGCSendsAListEvenWhenEmpty(t *testing.T) {
	p := newPlugins(t)
	steps := []chain.Step{p.step("a", "fail 5 broken"), p.step("b", "")}
	wantError(t, p.GC(t.Context(), steps, nil), "delegate a: GC: broken")
	wantText(t, p.read("b.GC"), `"cni.dev/valid-attachments":[]`, `"cni.dev/attachments":[]`)
	wantError(t, p.GC(t.Context(), steps, []types.GCAttachment{{ContainerID: "c1", IfName: "eth0"}}))
	wantText(t, p.read("b.GC"), `"cni.dev/valid-attachments":[{"containerID":"c1","ifname":"eth0"}]`)
	if got := string(steps[1].Config); got != `{"name": "apps"}` {
		t.Errorf("GC changed the caller's step to %s", got)
	}
}

func TestVersionFallback(t *testing.T) {
	for _, c := range []struct {
		name, runner, plugin, verb, calls string
		fails                             bool
	}{
		{"same version asks nothing", "1.0.0", `"1.0.0"`, "ADD", "ADD a", false},
		{"newest older version", "1.1.0", `"0.3.1", "1.0.0", "0.4.0"`, "ADD", "ADD a, VERSION a, ADD a 1.0.0", false},
		{"older before newer", "0.4.0", `"0.3.1", "1.0.0"`, "ADD", "ADD a, VERSION a, ADD a 0.3.1", false},
		{"oldest newer version", "0.3.0", `"1.1.0", "1.0.0"`, "ADD", "ADD a, VERSION a, ADD a 1.0.0", false},
		{"nothing in common", "1.0.0", `"0.2.0"`, "ADD", "ADD a, VERSION a, DEL a, VERSION a", true},
		{"plugin predates CHECK", "1.0.0", `"0.3.1"`, "CHECK", "CHECK a, VERSION a", false},
		{"plugin predates STATUS", "1.1.0", `"1.0.0"`, "STATUS", "STATUS a, VERSION a", false},
		{"conflist predates CHECK", "0.3.1", `"0.3.1", "1.0.0"`, "CHECK", "", false},
		{"conflist predates STATUS", "1.0.0", `"1.0.0", "1.1.0"`, "STATUS", "", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := newPlugins(t)
			p.Version = c.runner
			steps := []chain.Step{p.step("a", `supported='`+c.plugin+`'
				on VERSION && echo "{\"supportedVersions\": [$supported]}" && exit
				case $supported in *$version*) ;; *) on STATUS && fail 3 "missing containerID"; on CHECK && fail 4 "unknown command"; fail 1 incompatible ;; esac`)}
			var err error
			switch c.verb {
			case "ADD":
				_, err = p.Add(t.Context(), steps, nil)
			case "CHECK":
				err = p.Check(t.Context(), steps, nil)
			case "STATUS":
				err = p.Status(t.Context(), steps)
			}
			if (err != nil) != c.fails {
				t.Errorf("got %v, want failure: %t", err, c.fails)
			}
			p.wantCalls(c.calls)
		})
	}
}

func TestBadEnvironmentIsNotTakenForAnOldPlugin(t *testing.T) {
	p := newPlugins(t)
	step := p.step("a", `on VERSION && echo '{"supportedVersions": ["1.1.0"]}' && exit; fail 4 "bad netns"`)
	wantError(t, p.Check(t.Context(), []chain.Step{step}, nil), "bad netns")
	p.wantCalls("CHECK a, VERSION a")
}
