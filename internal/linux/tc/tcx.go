package tc

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Since Linux 6.6 a link can run programs without a qdisc, through tcx. That takes the privileges of the
// machine's real root. A program there is known by its name, which has its purpose and a checksum.

func namePrefix(purpose Purpose) string { return fmt.Sprintf("nbc_%02x_", purpose) }

func nameOf(purpose Purpose, program Program) string {
	return fmt.Sprintf("%s%08x", namePrefix(purpose), crc32.ChecksumIEEE([]byte(program)))
}

// attached is a program on one of a link's tcx hooks.
type attached struct {
	direction direction
	id        uint32
	name      string
}

func (a attached) isFor(purpose Purpose) bool { return strings.HasPrefix(a.name, namePrefix(purpose)) }

func (d direction) hook() uint32 {
	if d == ingress {
		return unix.BPF_TCX_INGRESS
	}
	return unix.BPF_TCX_EGRESS
}

// The parts of the kernel's bpf_attr that each command reads. A pointer takes 64 bits, as it does on
// every platform that the plugin is built for.
type (
	loadAttr struct {
		kind, count           uint32
		instructions, license unsafe.Pointer
		_                     [6]uint32
		name                  [unix.BPF_OBJ_NAME_LEN]byte
	}
	attachAttr struct{ link, program, hook, flags, replaced uint32 }
	queryAttr  struct {
		link, hook, _, _ uint32
		ids              unsafe.Pointer
		count            uint32
		// The kernel writes a revision at the end of this.
		_ [9]uint32
	}
	infoAttr struct {
		program, size uint32
		info          unsafe.Pointer
	}
	// programInfo is the start of bpf_prog_info.
	programInfo struct {
		_    [8]uint64
		name [unix.BPF_OBJ_NAME_LEN]byte
	}
)

func callBPF[Attr any](command uintptr, attr *Attr) (int, error) {
	result, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr))
	runtime.KeepAlive(attr)
	if errno != 0 {
		return 0, errno
	}
	return int(result), nil
}

// errNoTCX says that this kernel, or this process, cannot use tcx.
var errNoTCX = errors.New("tcx is not available")

func lacksTCX(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) ||
		errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.E2BIG)
}

// listAttached returns none if the link is gone.
func listAttached(index int, d direction) (programs []attached, err error) {
	ids := new([64]uint32) // A hook holds no more.
	query := queryAttr{link: uint32(index), hook: d.hook(), ids: unsafe.Pointer(ids), count: uint32(len(ids))}
	_, err = callBPF(unix.BPF_PROG_QUERY, &query)
	switch {
	case lacksTCX(err):
		return nil, errNoTCX
	case errors.Is(err, unix.ENODEV), errors.Is(err, unix.ENOENT):
		return nil, nil
	case err != nil:
		return nil, err
	}
	for _, id := range ids[:query.count] {
		name, err := programName(id)
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return nil, err
		}
		programs = append(programs, attached{d, id, name})
	}
	return programs, nil
}

func openProgram(id uint32) (fd int, err error) { return callBPF(unix.BPF_PROG_GET_FD_BY_ID, &id) }

func programName(id uint32) (string, error) {
	fd, err := openProgram(id)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	info := new(programInfo)
	_, err = callBPF(unix.BPF_OBJ_GET_INFO_BY_FD, &infoAttr{uint32(fd), uint32(unsafe.Sizeof(*info)), unsafe.Pointer(info)})
	return unix.ByteSliceToString(info.name[:]), err
}

// attach puts a program first on a hook, or in the place of old if that is not nil. It stays when the
// process ends. An empty program passes everything.
func attach(index int, d direction, purpose Purpose, program Program, old *attached) error {
	code := cmp.Or(program, Compile(Pass)).extended()
	load := loadAttr{kind: unix.BPF_PROG_TYPE_SCHED_CLS, count: uint32(len(code))}
	load.instructions = unsafe.Pointer(&code[0])
	load.license = unsafe.Pointer(new(byte))
	copy(load.name[:], nameOf(purpose, program))
	fd, err := callBPF(unix.BPF_PROG_LOAD, &load)
	if lacksTCX(err) {
		return errNoTCX
	}
	if err != nil {
		return fmt.Errorf("load a BPF program: %w", err)
	}
	defer unix.Close(fd)

	request := attachAttr{link: uint32(index), program: uint32(fd), hook: d.hook(), flags: unix.BPF_F_BEFORE}
	if old != nil {
		replaced, err := openProgram(old.id)
		if err != nil {
			return fmt.Errorf("replace a BPF program: %w", err)
		}
		defer unix.Close(replaced)
		request.flags = unix.BPF_F_REPLACE
		request.replaced = uint32(replaced)
	}
	if _, err := callBPF(unix.BPF_PROG_ATTACH, &request); err != nil {
		return fmt.Errorf("attach a BPF program: %w", err)
	}
	return nil
}

func (a attached) detach(index int) error {
	fd, err := openProgram(a.id)
	if err == nil {
		defer unix.Close(fd)
		_, err = callBPF(unix.BPF_PROG_DETACH, &attachAttr{link: uint32(index), program: uint32(fd), hook: a.direction.hook()})
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("detach a BPF program: %w", err)
	}
	return nil
}
