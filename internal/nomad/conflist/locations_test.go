package conflist

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

const (
	ownDirs = `client { cni_path = "/site/bin", cni_config_dir = "/site/net.d" }
		plugin "docker" { config { endpoint = "unix:///site/docker.sock" } }`
	inOwnDirs = "[/site/net.d /etc/cni/net.d] [/site/bin] /site/docker.sock"
	inDefault = "[/opt/cni/config /etc/cni/net.d] [/opt/cni/bin /usr/libexec/cni] /var/run/docker.sock"
	broken    = "client {"
)

type environment map[string]string

func (e environment) get(name string) string { return e[name] }

func write(t *testing.T, path, text string) string {
	t.Helper()
	err := os.WriteFile(path, []byte(text), 0o644)
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func decided(t *testing.T, l Locations, want string) {
	t.Helper()
	got := fmt.Sprintf("%v %v %v", l.ConflistDirs, l.PluginDirs, l.Docker)
	if got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestPrecedence(t *testing.T) {
	everyVariable := environment{"NETCONFPATH": "/env/a:/env/b", "CNI_PATH": "/env/bin", "DOCKER_HOST": "unix:///env/docker.sock"}
	for name, c := range map[string]struct {
		nomad string
		env   environment
		flags LocationFlags
		want  string
	}{
		"defaults":              {want: inDefault},
		"Nomad":                 {nomad: ownDirs, want: inOwnDirs},
		"environment":           {env: everyVariable, want: "[/env/a /env/b] [/env/bin] /env/docker.sock"},
		"environment and Nomad": {nomad: ownDirs, env: everyVariable, want: "[/env/a /env/b] [/env/bin] /site/docker.sock"},
		"flags": {nomad: ownDirs, env: everyVariable, flags: LocationFlags{ConfigDirs: []string{"/flag"}, DockerSocket: "unix:///flag.sock"},
			want: "[/flag] [/env/bin] /flag.sock"},
		"shared directory": {nomad: `client { cni_config_dir = "/etc/cni/net.d/" }`,
			want: "[/etc/cni/net.d] [/opt/cni/bin /usr/libexec/cni] /var/run/docker.sock"},
		"Docker over TCP": {nomad: `plugin "docker" { config { endpoint = "tcp://127.0.0.1:2375" } }`, want: inDefault},
	} {
		t.Run(name, func(t *testing.T) {
			c.flags.NomadConfig = []string{write(t, t.TempDir()+"/nomad.hcl", c.nomad)}
			decided(t, Locate(c.flags, c.env.get), c.want)
		})
	}
}

func TestNomadPathsFromTheEnvironment(t *testing.T) {
	own, empty := write(t, t.TempDir()+"/own.hcl", ownDirs), write(t, t.TempDir()+"/empty.hcl", "")
	env := environment{nomadConfigVariable: empty + ":" + own}
	l := Locate(LocationFlags{}, env.get)
	decided(t, l, inOwnDirs)
	if !slices.Equal(l.NomadArgs(), []string{"--nomad-config", empty, "--nomad-config", own}) {
		t.Errorf("another command would get %q", l.NomadArgs())
	}
	decided(t, Locate(LocationFlags{NomadConfig: []string{empty}}, env.get), inDefault)
}

func TestOnlyWhatWasNotNamedIsAGuess(t *testing.T) {
	file := write(t, t.TempDir()+"/nomad.hcl", broken)
	l := Locate(LocationFlags{NomadConfig: []string{file}}, environment{}.get)
	decided(t, l, inDefault)
	for _, err := range []error{l.RequireConflistDirs(), l.RequirePluginDirs(), l.RequireNomad("key")} {
		if err == nil || !strings.Contains(err.Error(), file+":1:") {
			t.Errorf("got %v, want an error with the file and the line", err)
		}
	}
	if !l.DockerIsGuessed() {
		t.Error("the default socket is taken for Nomad's")
	}

	l = Locate(LocationFlags{NomadConfig: []string{file}, DockerSocket: "/a"}, environment{"NETCONFPATH": "/b", "CNI_PATH": "/c"}.get)
	if l.RequireConflistDirs() != nil || l.RequirePluginDirs() != nil || l.DockerIsGuessed() {
		t.Error("what the operator has named is taken for a guess")
	}
}

func TestFindAgainKeepsTheLastWholeSettings(t *testing.T) {
	file := write(t, t.TempDir()+"/nomad.hcl", broken)
	l := Locate(LocationFlags{NomadConfig: []string{file}}, environment{}.get)
	for i, step := range []struct {
		text, want string
		guessed    bool
	}{
		{broken, inDefault, true},
		{ownDirs, inOwnDirs, false},
		{broken, inOwnDirs, false},
		{broken, inOwnDirs, false},
		{"", inDefault, false},
	} {
		write(t, file, step.text)
		l = l.FindAgain()
		decided(t, l, step.want)
		guessed, faulty := l.RequireConflistDirs() != nil, len(l.NomadFaults) > 0
		if guessed != step.guessed || faulty != (step.text == broken) {
			t.Errorf("step %d: guessed is %t, with faults %v", i, guessed, l.NomadFaults)
		}
	}
}
