package files_test

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/linux/files"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantFiles compares the working directory with "name mode content, ...".
func wantFiles(t *testing.T, want string) {
	t.Helper()
	entries, err := os.ReadDir(".")
	must(t, err)
	var files []string
	for _, entry := range entries {
		info, err := entry.Info()
		must(t, err)
		data, _ := os.ReadFile(entry.Name()) // a directory has none
		files = append(files, fmt.Sprintf("%s %o %s", entry.Name(), info.Mode().Perm(), data))
	}
	if got := strings.Join(files, ", "); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEveryForm(t *testing.T) {
	for name, c := range map[string]struct {
		write func(string, []byte) error
		mode  string
	}{
		"unlocked": {func(path string, data []byte) error { return files.Replace(path, data, 0o644) }, "644"},
		"locked":   {files.Locked{Suffix: ".tmp"}.Write, "600"},
		"synced":   {files.Locked{Suffix: ".new", Sync: true}.Write, "600"},
	} {
		t.Run(name+" leaves a reader the old content", func(t *testing.T) {
			t.Chdir(t.TempDir())
			must(t, c.write("a", []byte("the first")))
			reader, err := os.Open("a")
			must(t, err)
			defer reader.Close()
			must(t, c.write("a", []byte("next")))
			if old, err := io.ReadAll(reader); string(old) != "the first" {
				t.Errorf("the reader got %q, %v", old, err)
			}
			wantFiles(t, "a "+c.mode+" next")
		})
		t.Run(name+" leaves nothing after a failure", func(t *testing.T) {
			t.Chdir(t.TempDir())
			must(t, os.Mkdir("a", 0o700))
			for _, path := range []string{"a", "absent/a"} {
				if c.write(path, []byte("x")) == nil {
					t.Errorf("%s was written", path)
				}
			}
			wantFiles(t, "a 700 ")
		})
	}
}

func TestKilledWritersLeaveNothingThatPilesUp(t *testing.T) {
	t.Chdir(t.TempDir())
	files := files.Locked{Suffix: ".tmp"}
	must(t, os.WriteFile("a.tmp", []byte("half of a longer text"), 0o600))
	must(t, os.WriteFile("b.tmp", nil, 0o600))
	must(t, files.Write("a", []byte("whole")))
	files.RemoveTemp("a")
	files.RemoveTemp("b")
	wantFiles(t, "a 600 whole")
}
