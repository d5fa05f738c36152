package follow

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/nomad"
)

func TestAChangeLeadsToTheNextReport(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	kinds := []verdict{{State: catalog.Ready}, {State: catalog.Unchecked, NoShutdownDelay: true}, notReady("a check fails")}
	before := version{verdicts: verdicts{}, index: 1}
	for range 100 {
		after := verdicts{}
		for range random.IntN(10) {
			after[keyOf(fmt.Sprint(random.IntN(10)))] = kinds[random.IntN(len(kinds))]
		}
		text, err := json.Marshal(change{}.withDifference(before, after))
		var heard change
		if err != nil || json.Unmarshal(text, &heard) != nil {
			t.Fatalf("%s: %v", text, err)
		}
		if got, ok := heard.applyTo(before); !ok || !maps.Equal(got, after) {
			t.Fatalf("%s leads from %v to %v, want %v", text, before.verdicts, got, after)
		}
		if _, ok := heard.applyTo(version{verdicts: before.verdicts, index: before.index + 1}); ok {
			t.Fatalf("%s applies to another version", text)
		}
		before = version{verdicts: after, index: before.index + 1}
	}
}

func TestAReportFitsInAVariable(t *testing.T) {
	all := verdicts{}
	for i := range 2 * mostReported {
		all[keyOf(fmt.Sprint(i))] = notReady(fmt.Sprintf("check %.50q fails with status 503", fmt.Sprint(i, strings.Repeat("<", 60))))
	}
	ready := keyOf("ready")
	all[ready] = verdict{State: catalog.Ready}
	text, err := json.Marshal(record{Groups: groupsOf(all.bounded())})
	if err != nil || len(text) > nomad.MaxSize-100 || !strings.Contains(string(text), string(ready)) {
		t.Errorf("the record has %d bytes, or lacks the instance that is ready: %v", len(text), err)
	}
}
