package sqlite

import (
	"errors"
	"unsafe"

	"modernc.org/libc"
	lib "modernc.org/sqlite/lib"
)

// SQLite can limit only the memory of a whole process, which would let one user's
// statement fail every other. So its allocator is wrapped, and charges each block
// to the fence of the connection that asks, if that has one.

// largeBlock is the size from which an allocation also asks the fence whether to go on.
// A statement with no loop reaches no tick, however many large values it works on.
const largeBlock = 64 << 10

// allocator is SQLite's own.
var allocator struct {
	malloc  func(*libc.TLS, int32) uintptr
	free    func(*libc.TLS, uintptr)
	realloc func(*libc.TLS, uintptr, int32) uintptr
	size    func(*libc.TLS, uintptr) int32
}

// errAllocator is set if SQLite was in use before this package was initialized.
var errAllocator error

func init() {
	tls := libc.NewTLS()
	defer tls.Close()
	const size = int(unsafe.Sizeof(lib.Tsqlite3_mem_methods{}))
	block, args := tls.Alloc(size), tls.Alloc(16)
	defer tls.Free(size)
	defer tls.Free(16)
	methods := (*lib.Tsqlite3_mem_methods)(unsafe.Pointer(&libc.GoBytes(block, size)[0]))

	rc := lib.Xsqlite3_config(tls, lib.SQLITE_CONFIG_GETMALLOC, libc.VaList(args, block))
	if rc == lib.SQLITE_OK {
		wrap(&methods.FxMalloc, &allocator.malloc, fencedMalloc)
		wrap(&methods.FxFree, &allocator.free, fencedFree)
		wrap(&methods.FxRealloc, &allocator.realloc, fencedRealloc)
		allocator.size = function[func(*libc.TLS, uintptr) int32](methods.FxSize)
		rc = lib.Xsqlite3_config(tls, lib.SQLITE_CONFIG_MALLOC, libc.VaList(args, block))
	}
	if rc != lib.SQLITE_OK {
		errAllocator = errors.New("SQLite was started before its memory could be limited")
	}
}

// function reverses [callback].
func function[F any](pointer uintptr) F { return *(*F)(unsafe.Pointer(&pointer)) }

func wrap[F any](method *uintptr, original *F, wrapper F) {
	*original, *method = function[F](*method), callback(wrapper)
}

// charge reports whether the fence allows its memory to grow by so much.
func (f *Fence) charge(bytes int64) bool {
	if bytes > 0 && f.memory+bytes > f.MaxMemory {
		f.outOfMemory = true
		return false
	}
	if bytes >= largeBlock && !f.Tick() {
		return false
	}
	f.memory += bytes
	return true
}

func fencedMalloc(tls *libc.TLS, size int32) uintptr {
	if f := fenceOf(tls); f != nil && !f.charge(int64(size)) {
		return 0
	}
	return allocator.malloc(tls, size)
}

func fencedRealloc(tls *libc.TLS, block uintptr, size int32) uintptr {
	if f := fenceOf(tls); f != nil && !f.charge(int64(size-allocator.size(tls, block))) {
		return 0
	}
	return allocator.realloc(tls, block, size)
}

func fencedFree(tls *libc.TLS, block uintptr) {
	if f := fenceOf(tls); f != nil {
		f.memory -= int64(allocator.size(tls, block))
	}
	allocator.free(tls, block)
}
