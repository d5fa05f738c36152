package chain_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/pkg/chain"
)

// plugins is a directory of scripts that misbehave as real plugins rarely do.
type plugins struct {
	*chain.Runner
	t   *testing.T
	dir string
}

func newPlugins(t *testing.T) *plugins {
	t.Helper()
	t.Parallel()
	dir := t.TempDir()
	return &plugins{t: t, dir: dir, Runner: &chain.Runner{
		ContainerID: "c1", Netns: "/run/netns/c1", Path: []string{dir}, Version: "1.1.0", Tag: dir,
		Env: []string{"PATH=" + os.Getenv("PATH"), "DIR=" + dir},
	}}
}

// preamble logs each call and keeps its input. A script then exits through fail,
// or runs on to print an empty result.
const preamble = `#!/bin/sh
cd "$DIR"
input=$(cat)
version=${input#*'"cniVersion":"'}
version=${version%%'"'*}
echo "$CNI_COMMAND ${0##*/} $version" >>calls
printf %s "$input" >"${0##*/}.$CNI_COMMAND"
fail() { echo "{\"code\": $1, \"msg\": \"$2\"}"; exit 1; }
on() { [ "$CNI_COMMAND" = "$1" ]; }
`

func (p *plugins) step(name, script string) chain.Step {
	p.t.Helper()
	if err := os.WriteFile(filepath.Join(p.dir, name), []byte(preamble+script+"\necho {}\n"), 0o755); err != nil {
		p.t.Fatal(err)
	}
	return chain.Step{Type: name, IfName: "eth0", Config: json.RawMessage(`{"name": "apps"}`)}
}

func (p *plugins) read(name string) string {
	data, _ := os.ReadFile(filepath.Join(p.dir, name))
	return strings.TrimSpace(string(data))
}

// wantCalls compares the log, in which calls in the Runner's own version show none.
func (p *plugins) wantCalls(want string) {
	p.t.Helper()
	got := strings.NewReplacer(" "+p.Version, "", "\n", ", ").Replace(p.read("calls"))
	if got != want {
		p.t.Errorf("calls:\n got %s\nwant %s", got, want)
	}
}

func wantText(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is missing from %.500q", phrase, text)
		}
	}
}

func wantError(t *testing.T, err error, phrases ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error; want %q", phrases)
	}
	wantText(t, err.Error(), phrases...)
}

// answer is a script that reports one address.
func answer(address string) string {
	return `echo '{"ips": [{"address": "` + address + `"}]}'; exit`
}
