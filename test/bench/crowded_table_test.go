package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// What a cell says in place of a figure.
const (
	notMeasured = "not measured"
	callFailed  = "failed"
)

// crowdedTable returns the timings that are in dir, as Markdown.
func crowdedTable(p plan, dir string) (string, error) {
	var table strings.Builder
	table.WriteString("| Beside | Call (ms) |")
	for _, who := range p.contenders {
		table.WriteString(" " + who.title() + " |")
	}
	table.WriteString("\n|---|---|" + strings.Repeat("--:|", len(p.contenders)) + "\n")
	for _, c := range crowdedCases(p) {
		all, err := readTimings(dir, c, p.contenders)
		if err != nil {
			return "", err
		}
		if len(all) == 0 && p.timed { // -run left the case out
			continue
		}
		beside := c.noun
		if c.size > 0 {
			beside = grouped(c.size) + " " + c.noun
		}
		for _, call := range []struct {
			name    string
			samples func(timings) []float64
		}{
			{"ADD", func(t timings) []float64 { return t.Add }},
			{"DEL", func(t timings) []float64 { return t.Del }},
			{fmt.Sprint(min(crowdedBurst, p.parallel), " ADDs at once"), func(t timings) []float64 { return t.Burst }},
		} {
			fmt.Fprintf(&table, "| %s | %s |", beside, call.name)
			for _, who := range p.contenders {
				var reference []float64
				if who != stock {
					reference = call.samples(all[stock])
				}
				table.WriteString(" " + crowdedCell(call.samples(all[who]), reference, all[who].Failed) + " |")
			}
			table.WriteString("\n")
			beside = ""
		}
	}
	return table.String(), nil
}

func readTimings(dir string, c crowdedCase, contenders []contender) (map[contender]timings, error) {
	all := map[contender]timings{}
	for _, who := range contenders {
		data, err := os.ReadFile(filepath.Join(dir, c.id(who)+".json"))
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		var samples timings
		if err == nil {
			err = json.Unmarshal(data, &samples)
		}
		if err != nil {
			return nil, fmt.Errorf("timings of %s: %w", c.id(who), err)
		}
		all[who] = samples
	}
	return all, nil
}

// crowdedCell gives the median, the number of samples, and the ratio to the median
// of the reference, if there is one.
func crowdedCell(samples, reference []float64, failed bool) string {
	switch {
	case len(samples) == 0 && failed:
		return callFailed
	case len(samples) == 0:
		return notMeasured
	}
	cell := fmt.Sprintf("%s (%d)", rounded(median(samples)), len(samples))
	if len(reference) > 0 {
		cell += fmt.Sprintf(", %s× stock", rounded(median(samples)/median(reference)))
	}
	return cell
}

func TestCrowdedCell(t *testing.T) {
	for _, c := range []struct {
		samples, reference []float64
		failed             bool
		want               string
	}{
		{samples: []float64{30, 10, 20}, want: "20.0 (3)"},
		{samples: []float64{20}, reference: []float64{70, 90}, want: "20.0 (1), 0.25× stock"},
		{reference: []float64{80}, failed: true, want: callFailed},
		{want: notMeasured},
	} {
		if got := crowdedCell(c.samples, c.reference, c.failed); got != c.want {
			t.Errorf("%v against %v: got %q, want %q", c.samples, c.reference, got, c.want)
		}
	}
}
