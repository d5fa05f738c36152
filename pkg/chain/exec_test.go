package chain_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/pkg/chain"
)

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Errorf("still waiting for %s", what)
			return
		}
	}
}

// running is false for a zombie, which an init that reaps slowly may leave.
func running(pid string) bool {
	stat, err := os.ReadFile("/proc/" + pid + "/stat")
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func TestPluginErrors(t *testing.T) {
	for _, c := range []struct {
		name, script string
		code         uint
		text         string
	}{
		{"CNI error", `echo '{"code": 11, "msg": "busy", "details": "try later"}'; exit 1`, 11, "busy; try later"},
		{"text on stderr", `echo "panic: oops" >&2; exit 2`, types.ErrInternal, "exit status 2; panic: oops"},
		{"text on stdout", `echo usage; exit 1`, types.ErrInternal, "usage"},
		{"JSON without a message", `echo '{"code": 7}'; exit 1`, types.ErrInternal, `{"code": 7}`},
		{"killed", `kill -9 $$`, types.ErrInternal, "signal: killed"},
		{"flood", `yes | head -c 6000000; yes | head -c 100000 >&2; exit 1`, types.ErrInternal, "exit status 1"},
		{"success without a result", `exit 0`, types.ErrDecodingFailure, "decode result"},
		{"success with text", `echo done; exit 0`, types.ErrDecodingFailure, "decode result"},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := newPlugins(t)
			_, err := p.Add(t.Context(), []chain.Step{p.step("a", "on DEL && exit\n"+c.script)}, nil)
			wantError(t, err, "delegate a: ADD: ", c.text)
			if cause, _ := errors.AsType[*types.Error](err); cause == nil || cause.Code != c.code {
				t.Errorf("got %.200v, want code %d", cause, c.code)
			}
			if n := len(err.Error()); n > 5000 {
				t.Errorf("the message has %d bytes", n)
			}
			p.wantCalls("ADD a, DEL a")
		})
	}
}

// descendants starts one child in the plugin's process group with no tag, and
// one that keeps the tag and leaves the group.
const descendants = `on DEL && exit
env -i sleep 60 & grouped=$!
setsid sh -c 'echo $$ >escaped; exec sleep 60' &
until [ -s escaped ]; do sleep 0.01; done
echo $$ $grouped $(cat escaped) >pids
`

func TestHungPluginIsEndedWithItsDescendants(t *testing.T) {
	p := newPlugins(t)
	steps := []chain.Step{p.step("a", ""), p.step("b", descendants+"wait")}
	ctx, cancel := context.WithCancelCause(t.Context())
	timeout := errors.New("out of time")
	go func() {
		defer cancel(timeout)
		eventually(t, "the plugin to hang", func() bool { return p.read("pids") != "" })
	}()
	if _, err := p.Add(ctx, steps, nil); !errors.Is(err, timeout) {
		t.Errorf("got %v, want the context's cause", err)
	}
	p.wantCalls("ADD a, ADD b, DEL b, DEL a")
	for pid := range strings.FieldsSeq(p.read("pids")) {
		eventually(t, "process "+pid+" to end", func() bool { return !running(pid) })
	}
}

func TestChildOfAPluginOutlivesItsSuccessButNotItsCrash(t *testing.T) {
	for ending, survives := range map[string]bool{"echo {}; exit 0": true, "exit 3": false} {
		t.Run(ending, func(t *testing.T) {
			p := newPlugins(t)
			t.Cleanup(func() { _ = chain.Reap(p.Tag) })
			// The child holds the plugin's output open.
			_, err := p.Add(t.Context(), []chain.Step{p.step("a", "on DEL && exit; sleep 60 & echo $! >pid; "+ending)}, nil)
			if (err == nil) != survives {
				t.Fatalf("got %v", err)
			}
			eventually(t, "the child's fate", func() bool { return running(p.read("pid")) == survives })
		})
	}
}

func TestReapSparesOtherTags(t *testing.T) {
	tag := t.TempDir()
	pids := map[string]string{}
	for _, value := range []string{tag, tag + "x", ""} {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", "echo $$; exec sleep 60")
		cmd.Env = append(os.Environ(), chain.TagVariable+"="+value)
		out, _ := cmd.StdoutPipe()
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = cmd.Wait() })
		line := make([]byte, 16)
		n, _ := out.Read(line)
		pids[value] = strings.TrimSpace(string(line[:n]))
	}
	if err := errors.Join(chain.Reap(""), chain.Reap(tag)); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the tagged process to end", func() bool { return !running(pids[tag]) })
	if !running(pids[tag+"x"]) || !running(pids[""]) {
		t.Error("a process with another tag was killed")
	}
}

func TestEnvironmentOverridesWhatWasInherited(t *testing.T) {
	p := newPlugins(t)
	var stderr strings.Builder
	p.Env, p.Stderr = append(p.Env, "CNI_ARGS=stale", "CNI_IFNAME=stale"), &stderr
	step := p.step("a", `echo "$CNI_CONTAINERID|$CNI_NETNS|$CNI_IFNAME|$CNI_ARGS|$CNI_PATH" >&2`)
	if err := p.Del(t.Context(), []chain.Step{step}, nil); err != nil {
		t.Fatal(err)
	}
	wantText(t, stderr.String(), "c1|/run/netns/c1|eth0||"+p.dir+"\n")
}

func TestFind(t *testing.T) {
	self, plain, folder, good := t.TempDir(), t.TempDir(), t.TempDir(), t.TempDir()
	if err := errors.Join(
		os.Symlink("/proc/self/exe", filepath.Join(self, "bridge")),
		os.WriteFile(filepath.Join(plain, "bridge"), nil, 0o644),
		os.Mkdir(filepath.Join(folder, "bridge"), 0o755),
		os.WriteFile(filepath.Join(good, "bridge"), nil, 0o755),
	); err != nil {
		t.Fatal(err)
	}
	if path, err := chain.Find("bridge", []string{self, plain, folder, good}); path != filepath.Join(good, "bridge") {
		t.Errorf("got %q, %v", path, err)
	}
	t.Chdir(good) // an empty entry must not mean the working directory
	for dir, want := range map[string]string{self: "this program itself", plain: "not executable", folder: folder, "": "no plugin"} {
		_, err := chain.Find("bridge", []string{dir})
		wantError(t, err, want, "CNI_PATH")
	}
	for _, name := range []string{"", "../" + filepath.Base(good) + "/bridge", "a\x00"} {
		_, err := chain.Find(name, []string{good})
		wantError(t, err, "not a plugin name")
	}
}
