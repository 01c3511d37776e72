"""The few functions of libzmq that carry messages, looked up in the copy that pyzmq uses."""

from libc.stdint cimport uint64_t
from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym

cdef enum:
    DONTWAIT = 1
    SNDMORE = 2
    SRCFD = 2
    EVENTS = 15
    POLLIN = 1

cdef struct Message:
    uint64_t opaque[8]  # zmq_msg_t

ctypedef void (*Free)(void* data, void* hint) noexcept nogil

cdef struct Library:
    int (*init)(Message*) noexcept
    int (*init_size)(Message*, size_t) noexcept
    int (*init_data)(Message*, void* data, size_t, Free, void* hint) noexcept
    int (*close)(Message*) noexcept
    int (*move)(Message* target, Message* source) noexcept
    void* (*data)(Message*) noexcept
    size_t (*size)(Message*) noexcept
    int (*more)(Message*) noexcept
    int (*get)(Message*, int property) noexcept
    const char* (*gets)(Message*, const char* name) noexcept
    int (*send)(Message*, void* socket, int flags) noexcept
    int (*recv)(Message*, void* socket, int flags) noexcept
    int (*getsockopt)(void* socket, int option, void* value, size_t* size) noexcept


cdef inline bint _find(void* module, const char* name, void* function) noexcept:
    (<void**>function)[0] = dlsym(module, name)
    return (<void**>function)[0] != NULL


cdef inline bint load(Library* lib, const char* module_path) noexcept:
    """Searches a loaded module and the libraries that it is linked to."""
    cdef void* module = dlopen(module_path, RTLD_NOW)
    return (
        module != NULL
        and _find(module, "zmq_msg_init", &lib.init)
        and _find(module, "zmq_msg_init_size", &lib.init_size)
        and _find(module, "zmq_msg_init_data", &lib.init_data)
        and _find(module, "zmq_msg_close", &lib.close)
        and _find(module, "zmq_msg_move", &lib.move)
        and _find(module, "zmq_msg_data", &lib.data)
        and _find(module, "zmq_msg_size", &lib.size)
        and _find(module, "zmq_msg_more", &lib.more)
        and _find(module, "zmq_msg_get", &lib.get)
        and _find(module, "zmq_msg_gets", &lib.gets)
        and _find(module, "zmq_msg_send", &lib.send)
        and _find(module, "zmq_msg_recv", &lib.recv)
        and _find(module, "zmq_getsockopt", &lib.getsockopt)
    )
