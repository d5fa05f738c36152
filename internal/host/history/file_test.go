package history

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"nomad-bridge-cni/internal/model/config"
)

// Writers that race through several rotations lose and tear nothing, and stay in bounds.
func TestRotation(t *testing.T) {
	const writers, rounds, each = 4, 45, 4
	dir, padding := Dir(t.TempDir()+"/new"), strings.Repeat("x", fileLimit/200)
	follower, followed := dir.Follow(), map[string]int{}
	for round := range rounds {
		var wg sync.WaitGroup
		for writer := range writers {
			wg.Go(func() {
				for i := range each {
					e := Entry{Version: version, Step: fmt.Sprint(round, writer, i), Detail: padding}
					if err := dir.appendLine(config.Marshal(e)); err != nil {
						t.Error(err)
					}
				}
			})
		}
		wg.Wait()
		if err := follower.Read(func(e Entry) { followed[e.Step]++ }); err != nil {
			t.Fatal(err)
		}
	}
	for step, times := range followed {
		if times != 1 {
			t.Errorf("line %s was followed %d times", step, times)
		}
	}
	if len(followed) != writers*rounds*each {
		t.Errorf("followed %d lines, want %d", len(followed), writers*rounds*each)
	}
	kept := 0
	if skipped, err := dir.Read(func(Entry, bool) { kept++ }); skipped != 0 || err != nil || kept < 390 || kept > 610 {
		t.Errorf("read %d lines and skipped %d, want two to three files' worth and none: %v", kept, skipped, err)
	}
	if files, _ := os.ReadDir(string(dir)); len(files) != 3 {
		t.Errorf("the directory has %v, want three files", files)
	}
}

func TestLogThatCannotBeMovedStopsGrowing(t *testing.T) {
	dir := Dir(t.TempDir())
	if err := errors.Join(os.Mkdir(dir.older(), 0o700), os.WriteFile(dir.current(), nil, 0o600), os.Truncate(dir.current(), fileLimit)); err != nil {
		t.Fatal(err)
	}
	if dir.appendLine([]byte("{}")) == nil {
		t.Error("got no error")
	}
	if info, err := os.Stat(dir.current()); err != nil || info.Size() != fileLimit {
		t.Errorf("the log has grown past its limit: %v", err)
	}
}

func TestUnreadableLinesAreSkipped(t *testing.T) {
	dir := Dir(t.TempDir())
	const text = `{"version":1,"event":"ADD","later":true}` + "\n\n" + `{"version":2,"event":"DEL"}` + "\n" + `{"version":1,"ev` + "\x00\x00"
	if err := os.WriteFile(dir.current(), []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := dir.appendLine(config.Marshal(Entry{Version: version, Event: Repair})); err != nil {
		t.Fatal(err)
	}
	var events []Event
	skipped, err := dir.Read(func(e Entry, _ bool) { events = append(events, e.Event) })
	if got := fmt.Sprint(events, skipped, err); got != "[ADD repair] 2 <nil>" {
		t.Errorf("got %s", got)
	}
}
