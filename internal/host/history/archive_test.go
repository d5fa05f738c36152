package history

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// testLog writes entries that are a second apart.
type testLog struct {
	testing.TB
	Dir
	now     time.Time
	written int
}

func newTestLog(tb testing.TB) *testLog {
	return &testLog{TB: tb, Dir: Dir(tb.TempDir()), now: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)}
}

func (l *testLog) write(e Entry) {
	l.now = l.now.Add(time.Second)
	e.Version, e.Time, e.By, e.Boot = version, l.now, ByCall, thisBoot()
	line := e.line()
	l.written += len(line)
	if err := l.appendLine(line); err != nil {
		l.Fatal(err)
	}
}

// run writes a container's ADD and DEL.
func (l *testLog) run(h Holder) {
	l.write(Entry{Event: "ADD", Holder: h, State: Attached})
	l.write(Entry{Event: "DEL", Holder: h, State: Removed, Since: l.now})
}

func (l *testLog) ask(q Query) Answer {
	answer, err := l.Ask(q, nil)
	if err != nil || answer.Skipped > 0 {
		l.Fatalf("skipped %d lines: %v", answer.Skipped, err)
	}
	return answer
}

func (l *testLog) size() (total int64) {
	files, _ := os.ReadDir(string(l.Dir))
	for _, file := range files {
		info, err := file.Info()
		if err != nil {
			l.Fatal(err)
		}
		total += info.Size()
	}
	return total
}

// testHolder has scattered ports from firstPort on. job may be empty.
func testHolder(containerID, job string, firstPort, ports int) Holder {
	h := Holder{Network: "apps", ContainerID: containerID, IfName: "eth0", Addrs: []netip.Addr{netip.MustParseAddr("10.0.0.2")}}
	if job != "" {
		h.Job = model.Job{Namespace: "prod", ID: job, Group: "main", Alloc: containerID}
	}
	for i := range ports {
		h.Ports = append(h.Ports, portmap.Mapping{Protocol: portmap.UDP, HostPort: uint16(firstPort + 5*i), ContainerPort: uint16(1 + 3*i)})
	}
	return h
}

func TestNoisyJobPushesOutOnlyItsOwnHistory(t *testing.T) {
	const quietPort, noisyPort = 8080, 10000
	failure := func(h Holder) Entry { return Entry{Event: "ADD", Holder: h, Error: strings.Repeat("no room ", 125)} }
	for name, tc := range map[string]struct {
		quietJob string
		noise    func(l *testLog, id string)
	}{
		"scattered ports":       {"shop", func(l *testLog, id string) { l.run(testHolder(id, "media", noisyPort, 8192)) }},
		"ports without a job":   {"", func(l *testLog, id string) { l.run(testHolder(id, "", noisyPort, 1000)) }},
		"crash loop":            {"shop", func(l *testLog, id string) { l.run(testHolder(id, "worker", noisyPort, 1)) }},
		"dispatched runs":       {"shop", func(l *testLog, id string) { l.run(testHolder(id, "batch/dispatch-"+id, noisyPort, 10)) }},
		"the job's own errors":  {"shop", func(l *testLog, id string) { l.write(failure(testHolder(id, "shop", noisyPort, 1))) }},
		"errors without a job":  {"", func(l *testLog, id string) { l.write(failure(testHolder(id, "", noisyPort, 1))) }},
		"many jobs, many ports": {"shop", func(l *testLog, id string) { l.run(testHolder(id, "job-"+id, noisyPort, 1000)) }},
	} {
		t.Run(name, func(t *testing.T) {
			l := newTestLog(t)
			l.run(testHolder("quiet", tc.quietJob, quietPort, 1))
			var last string
			for i := 0; l.written < 4*fileLimit+fileLimit/2; i++ {
				last = fmt.Sprintf("noisy-%d", i)
				tc.noise(l, last)
			}
			if size := l.size(); size > 3*fileLimit {
				t.Errorf("the files take %d bytes", size)
			}

			all := l.ask(Query{})
			quiet := all.Holders[0]
			if quiet.ContainerID != "quiet" || quiet.End != "DEL" || !(Query{Port: quietPort}).matches(quiet.Holder) {
				t.Errorf("the oldest holder is %s, ended by %s; want the quiet one", quiet.ContainerID, quiet.End)
			}
			newest := all.Events[len(all.Events)-1]
			if newest.ContainerID != last || !(Query{Port: noisyPort}).matches(newest.Holder) {
				t.Errorf("the newest event is that of %s, want %s with its ports", newest.ContainerID, last)
			}
			for _, tenure := range all.Holders {
				if tenure.End != "DEL" || tenure.Until.Sub(tenure.From) != time.Second {
					t.Fatalf("%s lasts from %s to %s (%s)", tenure.ContainerID, tenure.From, tenure.Until, tenure.End)
				}
			}
			if !all.CompleteSince.After(all.Begins) {
				t.Errorf("the log begins at %s, and claims to be complete since %s", all.Begins, all.CompleteSince)
			}
		})
	}
}

// The drop-in's first line for a container has no ports, and must not outlast the others.
func TestContainerLosesItsOldestLinesFirst(t *testing.T) {
	var lines [][]byte
	for i := range 10 {
		id := fmt.Sprint("c", i)
		bridgeStep := Entry{Event: "ADD", Holder: testHolder(id, "", 1, 0)}
		del := Entry{Event: "DEL", Holder: testHolder(id, "", 1, 1000)}
		lines = append(lines, bridgeStep.line(), del.line())
	}
	want := bytes.Join(lines[14:], nil)
	got := bytes.Join(fairShare(lines, len(want)+1000), nil)
	if !bytes.Equal(got, want) {
		t.Errorf("kept %d bytes, want the %d of the last three containers", len(got), len(want))
	}
}

func TestKilledRotationRepeatsNoLine(t *testing.T) {
	l := newTestLog(t)
	l.run(testHolder("first", "shop", 8080, 1))
	if err := os.Rename(l.current(), l.older()); err != nil {
		t.Fatal(err)
	}
	l.run(testHolder("second", "shop", 8080, 1))
	for range 2 {
		if err := l.archiveOlder(); err != nil {
			t.Fatal(err)
		}
		if events := l.ask(Query{}).Events; len(events) != 4 {
			t.Errorf("got %d events, want 4", len(events))
		}
	}
	if err := os.Rename(l.current(), l.older()); err != nil {
		t.Fatal(err)
	}
	if events := l.ask(Query{}).Events; len(events) != 4 {
		t.Errorf("got %d events after the rotation, want 4", len(events))
	}
}

func TestLogRotatesWithoutItsArchive(t *testing.T) {
	l := newTestLog(t)
	for _, err := range []error{
		os.Mkdir(l.archive(), 0o700),
		os.WriteFile(l.older(), []byte("{}\n"), 0o600),
		os.WriteFile(l.current(), bytes.Repeat([]byte("\n"), fileLimit), 0o600),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	if l.appendLine([]byte("{last}")) == nil {
		t.Error("got no error")
	}
	if text, err := os.ReadFile(l.older()); !bytes.HasSuffix(text, []byte("{last}\n")) {
		t.Errorf("the full file has not been moved with its last line: %v", err)
	}
}

// BenchmarkArchive is what a rotation adds to the call that finds the current file full.
func BenchmarkArchive(b *testing.B) {
	for _, ports := range []int{1, 8192} {
		b.Run(fmt.Sprint(ports, " ports"), func(b *testing.B) {
			l := newTestLog(b)
			for i := 0; l.written < 3*fileLimit+fileLimit/2; i++ {
				l.run(testHolder(fmt.Sprintf("%036d", i), fmt.Sprint("job", i%50), 10000, ports))
			}
			full, err := os.ReadFile(l.archive())
			if err != nil {
				b.Fatal(err)
			}
			for b.Loop() {
				if err := l.archiveOlder(); err != nil {
					b.Fatal(err)
				}
				b.StopTimer()
				if err := os.WriteFile(l.archive(), full, 0o600); err != nil {
					b.Fatal(err)
				}
				b.StartTimer()
			}
		})
	}
}
